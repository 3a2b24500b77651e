"""Refusing the parts of a request that its route would not read. FastAPI by itself passes over them in silence."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args, get_origin

from fastapi import Request, params
from fastapi.routing import APIRoute

from tunefarm.core.errors import InputError

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_EMPTY_BODIES = (b"", b"{}", b"null")


def _is_list(annotation: object) -> bool:
    return list in map(get_origin, (annotation, *get_args(annotation)))


def _repeatable(fields: Sequence[Any]) -> dict[str, bool]:
    """By name. A record stands for its own fields."""
    found: dict[str, bool] = {}
    for field in fields:
        members = getattr(field.field_info.annotation, "model_fields", {field.alias: field.field_info})
        found |= {name: _is_list(member.annotation) for name, member in members.items()}
    return found


def _check(given: Iterable[tuple[str, object]], repeatable: Mapping[str, bool], place: str, takes: str) -> None:
    for name, count in Counter(name for name, _ in given).items():
        if name not in repeatable:
            raise InputError(f"{name}: this route has no such field in its {place}. {takes}")
        if count > 1 and not repeatable[name]:
            raise InputError(f"{name}: it is given {count} times. Give it once.")


async def refuse_unread_fields(request: Request) -> None:
    """A dependency of every route."""
    route: APIRoute = request.scope["route"]
    body = route.dependant.body_params
    query = _repeatable(route.dependant.query_params)
    form = _repeatable([field for field in body if isinstance(field.field_info, params.Form)])
    places = [f"{', '.join(names)} in the {place}" for place, names in (("query", query), ("form", form)) if names]
    if body and not form:
        places.append("a JSON body")
    takes = f"It takes {' and '.join(places) or 'no fields'}."
    _check(request.query_params.multi_items(), query, "query", takes)
    if body and not form:
        return
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() in _FORMS:
        _check((await request.form()).multi_items(), form, "form", takes)
    elif (await request.body()).strip() not in _EMPTY_BODIES:
        raise InputError(f"body: this route does not read it. {takes}")
