"""Scripts that time other engines under a board's own Python, 3.6 or later. The agent is sent one, and runs it.

Each takes its settings as JSON in its one argument, and prints a line of RESULT and JSON: its figures, or `reason`.
"""

import json
from pathlib import Path
from typing import Any, Dict, Mapping

RESULT = "tunefarm result: "


def script(name: str) -> bytes:
    return Path(__file__).with_name(f"{name}.py").read_bytes()


def script_result(answer: Mapping[str, Any]) -> Dict[str, Any]:
    """From the agent's answer to `run_program`. A script that broke gets a `reason` too."""
    if "no_program" in answer:
        return {"reason": answer["no_program"]}
    lines = answer["output"].strip().splitlines()
    for line in lines:
        if line.startswith(RESULT):
            return dict(json.loads(line[len(RESULT) :]))
    return {"reason": ": ".join([describe_status(answer["status"]), *(line[:300] for line in lines[-1:])])}


def describe_status(status: Any) -> str:
    if status is None:
        return "it did not end in time"
    if status == -9:
        return "it was killed, probably for lack of memory"
    return f"it ended with signal {-status}" if status < 0 else f"it ended with status {status}"
