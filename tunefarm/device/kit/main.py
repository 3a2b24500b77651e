"""The command line of a kit's run.py."""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Sequence

from tunefarm.device.agent.wire import Fields
from tunefarm.device.kit.examination import Examination, Failed
from tunefarm.device.kit.own_agent import OwnAgent
from tunefarm.device.kit.summary import figure_lines
from tunefarm.device.onboard.terminal import run_command


class Unusable(Exception):
    """Nothing can be checked."""


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run.py",
        description="Checks tunefarm's CUDA kernels on this machine's GPU and times them, in under 8 minutes.",
        epilog="The exit status is 0 if every check passed, 1 if one failed, and 2 if none could be made.",
    )
    parser.add_argument("--quick", action="store_true", help="One layer for each variant, and fewer timings: 1 minute.")
    parser.add_argument("-o", "--output", default="report.json", metavar="FILE", help="Default: report.json.")
    return parser.parse_args(argv)


def _read(folder: Path, digest: str) -> bytes:
    path = folder / "files" / digest
    data = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(data).hexdigest() != digest:
        raise Failed(f"The kit's file {digest[:12]} is missing or damaged. Unpack the archive again.")
    return data


def _manifest(folder: Path) -> Fields:
    try:
        manifest: Fields = json.loads((folder / "manifest.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Unusable(f"The kit's manifest.json cannot be read ({error}). Unpack the archive again.") from error
    if os.uname().machine not in manifest["runtimes"]:
        raise Unusable(f"This kit runs on {' and '.join(manifest['runtimes'])}, not on {os.uname().machine}.")
    return manifest


def _examine(folder: Path, quick: bool, output: Path) -> int:
    manifest, read, started = _manifest(folder), partial(_read, folder), time.monotonic()
    if output.is_dir() or not os.access(str(output if output.exists() else output.absolute().parent), os.W_OK):
        raise Unusable(f"{output} cannot be written. Name another file with -o.")
    runtime = manifest["runtimes"][os.uname().machine]
    with ExitStack() as held:
        scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="tunefarm-kit-"))
        agent = held.enter_context(closing(OwnAgent(str(folder / "agent.py"), scratch, runtime, read)))
        opened = agent.open()
        if opened["gpu"] is None:
            raise Unusable(f"There is no GPU to check. {opened['gpu_error']}")
        examination = Examination(manifest, read, agent.ask, opened["gpu"], quick)
        report = examination.report
        held.callback(lambda: output.write_text(json.dumps(report, indent=1) + "\n"))
        print(f"{opened['gpu']['name']}, with the kernels for {', '.join(report['generations']) or 'no Jetson'}")
        for check in examination.checks():
            print(f"ok      {check['name']}" if check["passed"] else f"FAILED  {check['name']}: {check['error']}")
    failed = [check["name"] for check in report["checks"] if not check["passed"]]
    print("", *figure_lines(report), "", sep="\n")
    verdict = f"{len(failed)} FAILED: {'; '.join(failed)}" if failed else "all passed"
    print(f"{len(report['checks'])} checks in {time.monotonic() - started:.0f} s, {verdict}.")
    print(f"Wrote {output}. It holds no name, address or serial number.")
    return 1 if failed else 0


def _command(folder: str, argv: Sequence[str]) -> int:
    options = _parse(argv)
    try:
        return _examine(Path(folder), options.quick, Path(options.output))
    except (Unusable, Failed, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def main(folder: str, argv: Sequence[str]) -> int:
    return run_command(lambda: _command(folder, argv))
