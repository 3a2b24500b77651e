"""Who may talk to the daemon, and how much they may send."""

import base64
import re
from dataclasses import asdict

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunefarm.daemon.access import Access
from tunefarm.daemon.dashboard.routes import ASSETS, signed_out_page
from tunefarm.daemon.handshake import CODE_PATH, HANDSHAKE_PATH, same_secret

_PLAIN_BODY_BYTES = 1 << 20
_COOKIE_LIFE_S = 90 * 86400
_API = "/api/v1"
_PAGE = re.compile(r"/|/dashboard(/jobs(/[^/]+)?)?/?")
_MARKS = {"X-Frame-Options": "DENY", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
_NO_TOKEN = HTTPException(
    401,
    "The daemon's token is missing or wrong. Set TUNEFARM_TOKEN, or send it as a bearer token.",
    {"WWW-Authenticate": 'Bearer realm="tunefarm"'},
)


def _offered_token(authorization: str) -> str:
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    try:
        return base64.b64decode(value).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    except ValueError:
        return ""


def _asks_for_a_page(request: Request) -> bool:
    return request.method == "GET" and bool(_PAGE.fullmatch(request.scope["path"]))


def _from_another_origin(request: Request) -> bool:
    headers = request.headers
    # The scheme is left out, since a proxy may have added TLS.
    origin = headers.get("origin")
    if origin is not None and re.sub("^https?://", "", origin).lower() != headers.get("host", "").lower():
        return True
    follows_a_link = _asks_for_a_page(request) and headers.get("sec-fetch-mode") == "navigate"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not follows_a_link


def _cookie_name(request: Request) -> str:
    """A name for each port, since two daemons of one host share a browser's cookies."""
    port = re.search(r":([0-9]+)$", request.headers.get("host", ""))
    return f"tunefarm-{port[1]}" if port else "tunefarm"


def _in_words(refusal: HTTPException, request: Request) -> Response:
    """A page or plain text for a person at a browser, and JSON for a program."""
    if refusal is _NO_TOKEN and _asks_for_a_page(request):
        return signed_out_page(request, _NO_TOKEN.headers or {})
    if "text/html" in request.headers.get("accept", ""):
        return PlainTextResponse(refusal.detail, refusal.status_code, refusal.headers)
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)


class Guard:
    """Stands before every route, so that a refused request's body is never stored. It also signs clients in."""

    def __init__(self, app: ASGIApp, access: Access, max_upload_mb: int) -> None:
        self._app = app
        self._access = access
        self._max_upload_mb = max_upload_mb

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        received_bytes = 0
        limit_bytes, too_large = self._limit(request.headers)
        marks = dict(_MARKS)

        async def counting() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > limit_bytes:
                raise too_large
            return message

        async def marking(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(marks)
            await send(message)

        answer: ASGIApp
        if _from_another_origin(request):
            answer = _in_words(HTTPException(403, "A web page of another origin may not use this daemon."), request)
        elif (request.method, scope["path"]) == ("GET", _API + HANDSHAKE_PATH):
            answer = self._greeting(request)
        elif self._redeems_a_code(request):
            marks["Set-Cookie"] = self._cookie(request)
            # The page hands the key to the browser's storage, which is this port's alone.
            request.state.session_key = self._access.key
            answer = self._app
        elif not self._admits(request):
            answer = _in_words(_NO_TOKEN, request)
        elif int(request.headers.get("content-length", 0)) > limit_bytes:
            answer = _in_words(too_large, request)
        elif (request.method, scope["path"]) == ("POST", _API + CODE_PATH):
            answer = JSONResponse(self._access.new_code())
        else:
            answer = self._app
        await answer(scope, counting, marking)

    def _limit(self, headers: Headers) -> tuple[int, HTTPException]:
        if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return _PLAIN_BODY_BYTES, HTTPException(413, "A request that is not an upload may have at most 1 MB.")
        detail = f"The upload is over this daemon's limit of {self._max_upload_mb} MB (daemon.max_upload_mb)."
        return self._max_upload_mb << 20, HTTPException(413, detail)

    def _greeting(self, request: Request) -> Response:
        asked = request.query_params
        greeting = self._access.greet(asked.get("nonce", ""), asked.get("proof", ""))
        return JSONResponse(asdict(greeting)) if greeting else _in_words(_NO_TOKEN, request)

    def _redeems_a_code(self, request: Request) -> bool:
        # A browser may fetch a pasted link ahead of time, and then throw the answer away.
        if (request.method, request.scope["path"]) != ("GET", "/") or "sec-purpose" in request.headers:
            return False
        return self._access.redeem(request.query_params.get("code", ""))

    def _cookie(self, request: Request) -> str:
        scheme = request.headers.get("x-forwarded-proto", request.scope["scheme"])
        flags = f"Max-Age={_COOKIE_LIFE_S}; Path=/; HttpOnly; SameSite=Lax{'; Secure' if scheme == 'https' else ''}"
        return f"{_cookie_name(request)}={self._access.cookie}; {flags}"

    def _admits(self, request: Request) -> bool:
        if self._access.accepts(_offered_token(request.headers.get("authorization", ""))):
            return True
        path = request.scope["path"]
        if request.method != "GET" or not (_asks_for_a_page(request) or path.startswith("/dashboard/")):
            return False
        is_asset = path.removeprefix("/dashboard/") in ASSETS
        return is_asset or same_secret(request.cookies.get(_cookie_name(request), ""), self._access.cookie)
