"""PTX text to kernels and variables."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from tests.ptx.opcodes import CARRY, TYPES, Fault

_STATEMENT = re.compile(
    r"""\s*(?:
        \.(?:version|target|address_size|minnctapersm)\b[^\n]* | \.pragma[^;]*; | [{}]
      | (?:\.visible\s+)?\.entry\s+(?P<entry>\w+)\s*\((?P<parameters>[^)]*)\)
      | \.maxntid(?P<most_threads>[^\n]*)
      | (?P<label>[\w$]+):
      | \.reg\s*\.(?P<register_type>\w+)\s(?P<registers>[^;]*);
      | (?P<variable>\.[^;]*);
      | (?P<instruction>\S[^;]*);?
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"(?:\.(?:extern|visible)\s+)?\.(?P<space>global|const|shared|local)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.(?P<type>\w+)\s+(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^}]*)\}?)?"
)
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+) )?(?P<opcode>[\w.:]+)(?P<operands>.*)")
_OPERAND = re.compile(r"\{(?P<vector>[^}]*)\}|\[(?P<base>[^]+]*)\+?(?P<offset>[^]]*)\]|[^,]+")


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    opcode: str
    parts: tuple
    """The opcode, split at its dots."""
    operands: tuple
    """Each is an Address, a list for a vector, or the text of a register, a variable or a literal."""
    guard: str | None
    line: int
    text: str


class Variable(NamedTuple):
    name: str
    space: str
    alignment: int
    size_bytes: int | None
    """None for dynamic shared memory, whose size the launch gives."""
    initial: bytes


@dataclass
class Kernel:
    name: str
    parameters: dict
    """The type of each, by name and in order. So are the registers."""
    registers: dict = field(default_factory=lambda: {CARRY: TYPES["u32"]})
    most_threads: int = 1024
    variables: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    instructions: list = field(default_factory=list)


class Module(NamedTuple):
    kernels: dict
    variables: list


def parse(ptx):
    text = re.sub(r"//.*", "", ptx)
    module = Module({}, [])
    kernel = None
    line = 1
    depth = 0
    for found in _STATEMENT.finditer(text):
        line += found[0].count("\n")
        depth += {"{": 1, "}": -1}.get(found[0].strip(), 0)
        if found["entry"]:
            parameters = re.findall(r"\.param\s+\.(\w+)\s+(\w+)", found["parameters"])
            kernel = Kernel(found["entry"], {name: TYPES[kind] for kind, name in parameters})
            module.kernels[kernel.name] = kernel
        elif found["most_threads"]:
            kernel.most_threads = prod(map(int, found["most_threads"].split(",")))
        elif found["label"]:
            kernel.labels[found["label"]] = len(kernel.instructions)
        elif found["registers"]:
            kernel.registers |= dict.fromkeys(_register_names(found["registers"]), TYPES[found["register_type"]])
        elif found["variable"]:
            (kernel if depth else module).variables.append(_variable(found["variable"], line))
        elif found["instruction"]:
            kernel.instructions.append(_instruction(" ".join(found["instruction"].split()), line))
    return module


def _register_names(listed):
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", listed):
        yield from [f"{name}{index}" for index in range(int(count))] if count else [name]


def _variable(text, line):
    found = _VARIABLE.fullmatch(text.strip())
    if not found:
        raise Fault(f"Line {line} has the unknown directive `{text.splitlines()[0]}`. Add it to tests/ptx/parser.py.")
    item_bytes = TYPES[found["type"]].itemsize
    size_bytes = None if found["count"] == "" else item_bytes * int(found["count"] or 1)
    values = [literal(each.strip()) for each in found["values"].split(",")] if found["values"] else []
    initial = np.array(values, np.uint64).astype(f"u{item_bytes}").tobytes()
    return Variable(found["name"], found["space"], int(found["alignment"] or item_bytes), size_bytes, initial)


def _instruction(text, line):
    found = _INSTRUCTION.fullmatch(text)
    operands = tuple(map(_operand, _OPERAND.finditer(found["operands"].replace(" ", ""))))
    return Instruction(found["opcode"], tuple(found["opcode"].split(".")), operands, found["guard"], line, text)


def _operand(found):
    if found["vector"]:
        return found["vector"].split(",")
    if found["base"]:
        return Address(found["base"], int(found["offset"] or "0", 0))
    return found[0]


def literal(text):
    """The 64 bits of a number. A float is written as its bits in hexadecimal, after `0f` or `0d`."""
    return int(re.sub("^0[fFdD]", "0x", text).removesuffix("U"), 0) % (1 << 64)
