"""An upload's body, which is read from the disk while it is sent. That of requests is made in memory."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from urllib3.fields import RequestField

_CHUNK_BYTES = 1 << 20


class MultipartBody:
    """Each iteration gives all of it, so a request can be tried again."""

    def __init__(self, fields: Mapping[str, str], files: Sequence[tuple[str, Path]]) -> None:
        self._boundary = secrets.token_hex(16)
        self.content_type = f"multipart/form-data; boundary={self._boundary}"
        self._pieces: list[bytes | Path] = []
        for name, text in fields.items():
            self._add(name, None, text.encode())
        for name, path in files:
            self._add(name, path.name, path)
        self._pieces.append(f"--{self._boundary}--\r\n".encode())

    def _add(self, name: str, file_name: str | None, content: bytes | Path) -> None:
        field = RequestField(name, b"", file_name)
        field.make_multipart()
        head = f"--{self._boundary}\r\n{field.render_headers()}"
        self._pieces += [head.encode(errors="replace"), content, b"\r\n"]

    def __len__(self) -> int:
        return sum(len(piece) if isinstance(piece, bytes) else piece.stat().st_size for piece in self._pieces)

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
                continue
            with piece.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
