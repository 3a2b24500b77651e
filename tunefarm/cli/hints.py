"""Suggested commands. Messages are written and stored with no --results or --server; they get the user's here."""

import argparse
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

_PLACES = ("results", "server")
_WORDS = r"""(?:'[^']*'|"[^"]*"|(?! -- )[^`'"])*"""
"""A command's words, quoted as for a shell, up to the closing backtick or the end of its options."""
_HINT = re.compile(rf"`tunefarm ([a-z]+){_WORDS}")

_added: dict[str, str] = {}
"""By command: the option that says where this process's jobs are."""


def carry_place(arguments: Sequence[str], options: Mapping[str, Collection[str]]) -> None:
    """From now on, hints repeat the place that `arguments` give. `options` has the parameters of each command."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for place in _PLACES:
        parser.add_argument(f"--{place}")
    _added.clear()
    with suppress(argparse.ArgumentError):
        for place, value in vars(parser.parse_known_args(arguments)[0]).items():
            if value:
                option = f" --{place} {shlex.quote(value)}"
                _added.update({command: option for command, names in options.items() if place in names})


def with_place(text: str) -> str:
    def completed(hint: re.Match[str]) -> str:
        option = _added.get(hint[1], "")
        return hint[0] if option in hint[0] else hint[0] + option

    return _HINT.sub(completed, text) if _added else text
