"""Joins the agent's modules, and those that it shares with a bundle, into the one file that a board runs."""

import ast
from collections import defaultdict
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from tunefarm.device.agent.settings import Settings

_HEAD = '''\
#!/usr/bin/env python3
"""The tunefarm agent: offers this board for tuning. Start it with `python3 agent.py`; --help lists its flags.

It needs Python 3.6 or later and nothing else. `tunefarm agent` wrote it. Keep it private: whoever has the key below
can pose as one of your boards, and be sent your models.
"""

WRITTEN = {{
{settings}}}

'''
_TAIL = """

if __name__ == "__main__":
    sys.exit(main(Settings(**WRITTEN)))
"""


def agent_source(settings: Settings | None = None) -> str:
    """With no settings, a file that holds no keys and serves only with `--stdio`."""
    lines = "".join(f"    {name!r}: {value!a},\n" for name, value in (settings or Settings())._asdict().items())
    return _HEAD.format(settings=lines) + _joined() + _TAIL


@cache
def _joined() -> str:
    modules: set[str] = set()
    names: dict[str, set[str]] = defaultdict(set)
    sections: dict[str, str] = {}

    def add(module: str) -> None:
        """After the modules that it imports."""
        package, _, name = module.rpartition(".")
        spec = find_spec(module)
        assert spec is not None and spec.origin is not None
        text = Path(spec.origin).read_text(encoding="utf-8")
        tree = ast.parse(text)
        head_lines = tree.body[0].end_lineno
        for node in tree.body:
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif not isinstance(node, ast.ImportFrom) or node.module is None:
                continue
            elif not (source := resolve_name("." * node.level + node.module, package)).startswith("tunefarm."):
                names[source].update(alias.name for alias in node.names)
            elif source not in sections:
                add(source)
            head_lines = node.end_lineno
        title = [f"{'-' * 4} {name} ".ljust(118, "-"), *(ast.get_docstring(tree) or "").splitlines()]
        body = "\n".join(text.splitlines()[head_lines:]).strip("\n")
        sections[module] = "".join(f"# {line}\n" for line in title) + f"\n{body}\n"

    add("tunefarm.device.agent.main")
    imports = [f"import {module}\n" for module in sorted(modules)]
    imports += [f"from {module} import {', '.join(sorted(names[module]))}\n" for module in sorted(names)]
    return "\n\n".join(["".join(imports), *sections.values()])
