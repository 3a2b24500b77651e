"""Times `tunefarm plot` and `tunefarm report`, start-up included, on made-up histories.

    python -m benchmarks.plots

It exits with status 1 if a command is over its limit: 10 s at 8,000 trials, 30 s at 80,000.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic_history import fill

LIMITS_S = {8_000: 10, 80_000: 30}
COMMANDS = {
    "plot": ["plot", "synthetic", "-o", "plots"],
    "plot --format svg": ["plot", "synthetic", "-o", "plots", "--format", "svg"],
    "report": ["report", "synthetic", "-o", "report.html"],
}


def run_s(arguments: list[str], folder: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "tunefarm", *arguments, "--results", str(folder)]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    print("| Trials | Command | Median (s) | Slowest (s) | Limit (s) |\n|--:|---|--:|--:|--:|")
    within = True
    for trials, limit_s in LIMITS_S.items():
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), trials, tasks=options.tasks)
            for name, arguments in COMMANDS.items():
                times_s = [run_s(arguments, Path(folder)) for _ in range(options.repeat)]
                median_s = statistics.median(times_s)
                within &= median_s < limit_s
                print(f"| {trials:,} | `{name}` | {median_s:.1f} | {max(times_s):.1f} | {limit_s} |", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
