"""Each revision's loops, pinned on a few schedules. `python -m tests.compiler.variants.pins` adds what is new.

It never changes a pin, so loops cannot change without a new revision.
"""

import hashlib
import json
import random
from dataclasses import replace
from pathlib import Path

import tvm_ffi

from tests.compiler.devices import CPUS, INT8_CPUS
from tunefarm.boards.catalog.profiles import profile
from tunefarm.compiler.graph.examples import LAYERS, layer_task
from tunefarm.compiler.graph.int8_examples import int8_layer_task
from tunefarm.compiler.variants.known_answers import trial_device
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.tuning import Schedule
from tunefarm.target.instructions import Instruction

FILE = Path(__file__).with_name("pins.jsonl")
DEVICES = {"avx2": CPUS["avx2"], "neon": CPUS["neon"], "nano": profile("jetson-nano")}
DEVICES |= {"xavier": profile("jetson-xavier-nx"), "orin": profile("jetson-orin-nano")}
DEVICES["plain nano"] = replace(DEVICES["nano"], gpu=replace(DEVICES["nano"].gpu, failed=tuple(Instruction)))
HALF = " in float16"
CASES = [(name, device) for name in LAYERS for device in ("avx2", "neon", "nano")]
CASES += [(name + HALF, device) for name in ("pooled", "deep", "wide depthwise") for device in DEVICES]
CASES += [("first layer" + HALF, "orin"), ("deep", "orin")]
CASES += [(name + HALF, device) for name in ("long attention", "batched product") for device in ("xavier", "orin")]
CODES = " in int8"
DEVICES["plain xavier"] = trial_device(DEVICES["xavier"], Instruction.DP4A)
CASES += [("narrow" + CODES, device) for device in ("nano", "plain xavier", "xavier", "orin")]
CASES += [("tall depthwise" + CODES, device) for device in ("nano", "orin")]
CASES += [(name + CODES, "orin") for name in ("first layer", "residual", "wide depthwise", "inverted residual", "sum")]
CASES += [(name + CODES, "xavier") for name in ("float layer", "maxpool", "wide route", "gated", "side by side")]
DEVICES |= {name: INT8_CPUS[name] for name in ("avx512 vnni", "sdot")}
CASES += [(name + CODES, device) for name in ("depthwise", "sum") for device in ("avx2", "avx512 vnni", "neon", "sdot")]
CASES += [(name + CODES, "avx2") for name in ("wide depthwise", "maxpool", "global pool", "route", "quantise")]
CASES += [(name + CODES, device) for name in ("first layer", "pooled") for device in ("avx2", "avx512 vnni", "sdot")]
CASES += [(name + CODES, "avx2") for name in ("head", "halving", "float layer", "inverted residual", "side by side")]
CASES += [("deep" + CODES, "neon"), ("gated" + CODES, "sdot"), ("pieces" + CODES, "avx2")]
CASES += [(name + HALF, device) for name in ("inverted residual", "expanded") for device in ("xavier", "orin")]
CASES += [("separable" + HALF, "orin"), ("excited" + HALF, "orin")]


def task_of(name):
    if name.endswith(CODES):
        return int8_layer_task(name.removesuffix(CODES))
    return layer_task(name.removesuffix(HALF), "float16" if name.endswith(HALF) else "float32")


def read_pins():
    """Each is a variant, its revision, a layer, a device, the knobs, and then the three hashes."""
    return [json.loads(line) for line in FILE.read_text().splitlines()]


def hashes(variant, revision, name, device, knobs):
    """Of the task, the schedule and the loops."""
    task = task_of(name)
    schedule = Schedule(variant, knobs, revision)
    kernel = kernel_for(task, schedule, DEVICES[device])
    loops = repr((kernel.hash, tvm_ffi.structural_hash(kernel.scheduled().mod)))
    return [task.workload, schedule.hash, hashlib.sha256(loops.encode()).hexdigest()[:16]]


def main():
    pinned, rng = {tuple(pin[:4]) for pin in read_pins()}, random.Random(0)
    with FILE.open("a") as file:
        for name, device in CASES:
            members = list(space_for(task_of(name), DEVICES[device]).everything())
            for one in {one.variant: one for one in rng.sample(members, len(members))}.values():
                case = [one.variant, one.revision, name, device, one.knobs]
                if tuple(case[:4]) not in pinned:
                    print(json.dumps([*case, *hashes(*case)]), file=file)


if __name__ == "__main__":
    main()
