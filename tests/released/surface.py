"""Lists what programs can rely on, as flat sets of names."""

import json
import re
from pathlib import Path

import typer

import tunefarm
from tunefarm.cli import main
from tunefarm.core.config import DaemonConfig
from tunefarm.daemon.api import application
from tunefarm.store.database import Database

_OPEN_ENDED = {"knobs", "phases_s", "sensors"}
"""Their keys depend on the trial."""


def _flags(command, path):
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from _flags(inner, f"{path} {name}")


def _fields(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, path)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from () if name in _OPEN_ENDED else _fields(item, f"{path}.{name}")


def _json_fields(printed, results, bundle):
    commands = {
        "status": ["status", "cpu", "--json", "--results", results],
        "trials": ["trials", "nano", "--all", "--results", results],
        "events": ["events", "--json", "--results", results],
        "export": ["export", "nano", "-o", bundle, "--json", "--results", results],
        "inspect": ["inspect", bundle, "--json"],
        "models": ["models", "--json"],
    }
    for name, words in commands.items():
        yield from _fields(json.loads(printed(*words)), name)
    yield from _fields(json.loads((bundle / "graph.json").read_text()), "graph.json")
    job = tunefarm.Results(results).job("cpu")
    for name in ("tasks", "trials", "events"):
        yield from (f"JobResults.{name}.{column}" for column in getattr(job, name).columns)


def _http(results):
    with Database(results) as database:
        schema = application(database, DaemonConfig()).openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {one['name']}" for one in route.get("parameters", ()))
    for name, record in schema["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in (*record.get("properties", ()), *record.get("enum", ())))


def _c_api(bundle):
    header = re.sub(r"/\*.*?\*/", "", (bundle / "tunefarm.h").read_text(), flags=re.DOTALL)
    declarations = re.findall(r"^(TUNEFARM_API .*?;|typedef struct \{.*?\} \w+;)", header, re.DOTALL | re.MULTILINE)
    return [" ".join(each.split()) for each in (*declarations, *re.findall(r"TUNEFARM_\w+ = \d+", header))]


def surface(printed, results: Path, bundle: Path):
    """`printed` gives a command's output. `results` is the saved folder, and `bundle` a place to export to."""
    return {
        "flags": sorted(_flags(typer.main.get_command(main._application()), "tunefarm")),
        "json": sorted(set(_json_fields(printed, results, bundle))),
        "http": sorted(_http(results)),
        "c": sorted(_c_api(bundle)),
        "python": sorted(tunefarm.__all__),
    }
