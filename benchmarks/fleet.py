"""A deploy to ten real agents on loopback: one away, one a simulated Jetson, and one killed in mid-transfer.

It takes two bundles for this machine, and fails unless each board is reported rightly, a second run completes the
deploy, a rollback undoes it, and a program that keeps loading one board's stable path always gets a whole bundle.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.rig.farm import Rig
from tests.rig.processes import eventually
from tunefarm.boards.catalog.profiles import profile
from tunefarm.bundle import host_runtime
from tunefarm.device.onboard import Bundle
from tunefarm.sim import environment

KEY = "fleet"
BOARDS = 10


def keep_loading(path: Path, stop: threading.Event) -> Counter[str]:
    loads: Counter[str] = Counter()
    while not stop.wait(0.01):
        with Bundle(path, host_runtime()) as bundle:
            loads[Path(bundle.folder).name] += 1
    return loads


def check(old: Path, new: Path, folder: Path, rig: Rig, threads: ThreadPoolExecutor, stop: threading.Event) -> None:
    tracker, homes = rig.tracker(), [folder / f"data{number}" for number in range(BOARDS)]
    kinds = [{"TUNEFARM_CPU_ONLY": "1"}] * (BOARDS - 1) + [environment(profile("jetson-nano"), folder / "sim")]
    agents = [
        rig.agent(KEY, tracker, relayed=number == 2, env={**kind, "XDG_DATA_HOME": str(home)})
        for number, (kind, home) in enumerate(zip(kinds, homes, strict=True))
    ]
    away, cut = agents[1:3]

    def deploy(free: int, wanted: dict[str, int], *words: object) -> None:
        rig.wait_until_free(tracker, KEY, free)
        places = ["--key", KEY, "--tracker", tracker.address, "--results", folder / "results"]
        command = [sys.executable, "-m", "tunefarm", "deploy", *words, *places, "--force", "--json"]
        rows = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False).stdout)
        print(*(f"{row['board']}: {row['note']}" for row in rows), "", sep="\n", flush=True)
        assert Counter(row["note"].partition(".")[0] for row in rows) == {**wanted, "Other kind": 1}

    deploy(BOARDS, {"Deployed": 9}, old)
    loading = threads.submit(keep_loading, homes[0] / "tunefarm/bundle", stop)
    away.kill()
    cut.link.delay(0.05)
    second = threads.submit(deploy, BOARDS - 1, {"Deployed": 7, "Away": 1, "Failed": 1}, new)
    kept = homes[2] / "tunefarm/.bundle"
    before = (homes[2] / "tunefarm/bundle").resolve()
    eventually(lambda: set(kept.glob("*/graph.json")) - {before / "graph.json"}, "the transfer to begin")
    cut.kill()
    second.result()
    assert (homes[2] / "tunefarm/bundle").resolve() == before
    cut.link.delay(0)
    for agent in (away, cut):
        agent.start()
    deploy(BOARDS, {"Deployed": 2, "Unchanged": 7}, new)
    rig.wait_until_free(tracker, KEY, BOARDS)
    places = ["--key", KEY, "--tracker", str(tracker.address), "--results", str(folder / "results")]
    subprocess.run([sys.executable, "-m", "tunefarm", "deploy", "--rollback", *places], check=True)
    assert {(home / "tunefarm/bundle").resolve().name for home in homes[:-1]} == {before.name}
    stop.set()
    print(f"Whole loads meanwhile, by bundle: {dict(loading.result())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    options, stop = parser.parse_args(), threading.Event()
    with tempfile.TemporaryDirectory() as name, Rig(Path(name, "rig")) as rig, ThreadPoolExecutor(2) as threads:
        try:
            check(options.old, options.new, Path(name), rig, threads, stop)
        finally:
            stop.set()


if __name__ == "__main__":
    main()
