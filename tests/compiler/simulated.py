"""Checking builds on a simulated GPU, whose driver needs a process of its own."""

import json
import os
import pickle
import subprocess
import sys

from tests.compiler import board
from tests.compiler.devices import SIMULATED_NANO
from tunefarm.compiler.build import build_candidate
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.sim import environment
from tunefarm.target.runtime import runtime_library


def errors_of_defaults(tasks, folder):
    """How far each task's default kernel is from its reference, on a Nano."""
    cases = [
        (build_candidate(task, space_for(task, SIMULATED_NANO).default(), SIMULATED_NANO), checks_of(task).varied)
        for task in tasks
    ]
    (folder / "runtime.so").write_bytes(runtime_library(SIMULATED_NANO.cpu))
    (folder / "cases").write_bytes(pickle.dumps(cases))
    command = [sys.executable, board.__file__, folder / "runtime.so", folder / "cases"]
    return json.loads(subprocess.check_output(command, env={**os.environ, **environment(SIMULATED_NANO, folder)}))
