"""Parameters that stand for several flags, such as those of an option record."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any, get_args

import typer

from tunefarm.core.flags import Flag

Given = dict[str, Any]
"""The flags that the user gave, by the names of their fields. Their record checks them."""


@dataclass(frozen=True)
class Group:
    """A parameter's annotation. The command takes the flags that `parameters` lists, and gets what `make` makes."""

    parameters: Callable[[], Iterable[Parameter]]
    make: Callable[..., Any]


def option(name: str, flag: Flag) -> Any:
    word = name.replace("_", "-")
    spelling = f"--{word}/--no-{word}" if flag.negatable else f"--{word}"
    return typer.Option(spelling, metavar=flag.metavar, help=flag.help, rich_help_panel=flag.panel)


def _parameter(name: str, annotation: object, flag: Flag) -> Parameter:
    kind: Any = next((kind for kind in (bool, int) if annotation in (kind, kind | None)), str)
    if flag.repeatable:
        kind = list[kind]
    annotated = Annotated[kind | None, option(name, flag)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotated)


def flags_of(record: str, /, *names: str, **reworded: Flag) -> Group:
    """The flags of the record at `MODULE:CLASS`: those that are `reworded` and those named, or else all."""

    def parameters() -> list[Parameter]:
        fields = pkgutil.resolve_name(record).model_fields
        flags = {name: one for name, field in fields.items() for one in field.metadata if isinstance(one, Flag)}
        chosen = reworded | {name: flags[name] for name in sorted(names, key=list(flags).index)}
        return [_parameter(name, fields[name].annotation, flag) for name, flag in (chosen or flags).items()]

    return Group(parameters, lambda **values: {name: one for name, one in values.items() if one not in (None, [])})


def spread(command: Callable[..., Any], with_groups: bool) -> Callable[..., Any]:
    """The command as Typer needs it, with a parameter for each flag. Only `with_groups` can it be run."""
    parameters: list[Parameter] = []
    groups: dict[str, tuple[Group, list[Parameter]]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        group = next((one for one in get_args(parameter.annotation) if isinstance(one, Group)), None)
        if group is None:
            parameters.append(parameter)
        elif with_groups:
            members = list(group.parameters())
            groups[name] = group, members
            parameters += members

    @wraps(command)
    def run(**values: Any) -> None:
        made = {}
        for name, (group, members) in groups.items():
            made[name] = group.make(**{member.name: values.pop(member.name) for member in members})
        command(**values, **made)

    signature = inspect.Signature([parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
