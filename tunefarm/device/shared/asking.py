"""The host's end of a request, which the kit shares."""

from typing import Callable, Mapping, Sequence

from tunefarm.device.shared.wire import MORE, Bytes, Fields, Message, add_piece, split_message, unpack_message

ATTEMPTS = 3

Ask = Callable[[Fields, Sequence[Bytes]], Message]
Files = Mapping[str, Callable[[], bytes]]
"""How to read each file, by its digest."""


class FilesLost(Exception):
    """The board keeps asking for files that it has been sent."""


def exchange_message(exchange: Callable[[bytes], bytes], message: bytes) -> Message:
    """`exchange` sends one frame and gives the one that comes back."""
    for piece in split_message(message):
        frame = exchange(piece)
    answer = bytearray()
    while not add_piece(answer, frame):
        frame = exchange(MORE)
    return unpack_message(answer)


def ask_supplying(ask: Ask, fields: Fields, blobs: Sequence[Bytes], files: Files) -> Message:
    """Asks as if the board had the files, and sends only those that it says it lacks."""
    for _ in range(ATTEMPTS):
        answer = ask(fields, blobs)
        if "missing" not in answer.fields:
            return answer
        for digest, read in files.items():
            if digest in answer.fields["missing"]:
                ask({"request": "put", "needed": list(files)}, [read()])
    raise FilesLost("it loses the files that it is sent")
