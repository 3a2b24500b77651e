"""The text of a cfg file: sections of keys, each of which remembers its line."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.models.limits import MAX_CFG_BYTES, MAX_LAYERS, read_file

_SPELLINGS = {
    "avg": "avgpool",
    "conn": "connected",
    "conv": "convolutional",
    "local_avg": "local_avgpool",
    "max": "maxpool",
    "network": "net",
    "silence": "empty",
    "soft": "softmax",
}
_LARGEST_NUMBER = 2**31 - 1


@dataclass
class Section:
    kind: str
    values: dict[str, str]
    origin: str
    """The file, or the built-in model."""
    line: int | None = None
    key_lines: dict[str, int] = field(default_factory=dict)
    read_keys: set[str] = field(default_factory=set)

    def place(self, key: str = "") -> str:
        line = self.key_lines.get(key, self.line)
        return f"{self.origin}{f', line {line}' if line else ''}: [{self.kind}]"

    def error(self, problem: str, key: str = "") -> InputError:
        setting = f" {key}={self.values[key][:60]}" if key in self.values else ""
        return InputError(f"{self.place(key)}{setting} {problem}")

    def text(self, key: str, default: str | None = None) -> str:
        self.read_keys.add(key)
        if (value := self.values.get(key, default)) is None:
            raise self.error(f"needs the key {key}.")
        return value

    def _parse(self, key: str, text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not abs(value) <= _LARGEST_NUMBER:
            raise self.error(f"needs a number where it has {text[:20]!r}.", key)
        return value

    def _parse_whole(self, key: str, text: str) -> int:
        if not (value := self._parse(key, text)).is_integer():
            raise self.error(f"needs a whole number where it has {text[:20]!r}.", key)
        return int(value)

    def number(self, key: str, default: float) -> float:
        return self._parse(key, self.text(key, str(default)))

    def numbers(self, key: str) -> list[float]:
        return [self._parse(key, part) for part in self.text(key).removesuffix(",").split(",")]

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._parse_whole(key, self.text(key, None if default is None else str(default)))
        if value < least:
            raise self.error(f"must be at least {least}.", key)
        return value

    def integers(self, key: str) -> list[int]:
        return [self._parse_whole(key, part) for part in self.text(key).split(",")]

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, least=0) != 0


def read_cfg(path: Path) -> list[Section]:
    # Comments come in any encoding, and all that matters is ASCII.
    return parse_cfg(read_file(path, MAX_CFG_BYTES).decode("utf-8-sig", errors="replace"), str(path))


def parse_cfg(text: str, origin: str) -> list[Section]:
    if "\0" in text:
        raise InputError(f"{origin} is not UTF-8 text. If it is a Darknet cfg, save it as UTF-8.")
    sections: list[Section] = []
    for number, raw in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = "".join(re.split("[#;]", raw, maxsplit=1)[0].split())
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[(\w{1,40})\]", line):
            sections.append(Section(_SPELLINGS.get(header[1], header[1]), {}, origin, number))
            if len(sections) > MAX_LAYERS + 1:
                raise InputError(f"{origin}, line {number}: the limit is {MAX_LAYERS:,} layers.")
        elif key and equals and sections:
            # Of two equal keys, Darknet reads the first.
            sections[-1].values.setdefault(key, value)
            sections[-1].key_lines.setdefault(key, number)
        elif line:
            wanted = "a [section] or key=value" if sections else "[net], with which a Darknet cfg starts"
            raise InputError(f"{origin}, line {number}: {raw.strip()[:60]!r} is not {wanted}.")
    if not sections:
        raise InputError(f"{origin} has no sections. A Darknet cfg starts with [net].")
    return sections
