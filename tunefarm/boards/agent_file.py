"""The one file that a board runs: the agent's settings, the text of each of its modules, and their loader."""

import ast
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from tunefarm.device.shared.settings import Settings

_HEAD = '''\
#!/usr/bin/env python3
"""The tunefarm agent: offers this board for tuning. Start it with `python3 agent.py`; --help lists its flags.

It needs Python 3.6 or later and nothing else. `tunefarm agent` wrote it. Keep it private: whoever has the key below
can pose as one of your boards, and be sent your models.
"""

import sys
from types import ModuleType

WRITTEN = {{
{settings}}}

MODULES = {{}}
'''
_TAIL = """
if __name__ == "__main__":
    for name, text in MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        module.__package__ = name.rpartition(".")[0]
        exec(compile(text, name, "exec"), vars(module))
    sys.exit(module.main(module.Settings(**WRITTEN)))
"""


def agent_source(settings: Settings | None = None) -> str:
    """With no settings, a file that holds no keys and serves only with `--stdio`."""
    lines = "".join(f"    {name!r}: {value!a},\n" for name, value in (settings or Settings())._asdict().items())
    return _HEAD.format(settings=lines) + "".join(_sections("tunefarm.device.agent.main")) + _TAIL


@cache
def _sections(module: str) -> list[str]:
    """The statements that hold a module's text and that of all it imports, each after those that it needs."""
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None
    text = Path(spec.origin).read_text(encoding="utf-8")
    sections = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), spec.parent)
            if source.startswith("tunefarm."):
                sections += _sections(source)
    return [*dict.fromkeys(sections), f"\nMODULES[{module!r}] = r'''{text}'''\n"]
