"""`tunefarm doctor`: why a board does or does not work."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import options
from tunefarm.cli.kit import show_builds
from tunefarm.cli.text import one_line, plain, print_json, say, write_file
from tunefarm.core.address import Address
from tunefarm.core.folders import file_stem


def doctor(
    key: options.Key = None,
    tracker: options.Tracker = None,
    server_address: options.ServerAddress = None,
    wait_s: Annotated[
        int, typer.Option("--wait", metavar="SECONDS", min=0, max=86400, help="How long to queue for a busy board.")
    ] = 90,
    full: Annotated[
        bool, typer.Option("--full", help="Then run the hardware kit through each agent, and write report-BOARD.json.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check each step from the tracker to a right result on the boards, and say what to do at the first that fails."""
    from tunefarm.core.config import tracker_address
    from tunefarm.farm.jobs.doctor import Doctor

    findings = []
    with closing(Doctor(wait_s, full, show_builds)) as examiner:
        if server_address:
            walk = examiner.examine_server(Address.parse(server_address), key)
        else:
            walk = examiner.examine_farm(tracker_address(tracker), key)
        for finding in walk:
            if not as_json:
                if finding.step == "registration" and finding.subject:
                    print(f"\nkey {one_line(finding.subject)}")
                message = plain(finding.message) if finding.step == "figures" else one_line(finding.message)
                print(f"{finding.verdict:<7}{finding.step:<14}{message}", flush=True)
            findings.append(finding)
    for board, report in examiner.reports.items():
        path = Path(f"report-{file_stem(board)}.json")
        write_file(path, json.dumps(report, indent=1).encode(), "Run it in another folder.")
        say(f"Wrote {path}.")
    if as_json:
        print_json([asdict(finding) for finding in findings])
    if any(finding.verdict == "failed" for finding in findings):
        raise typer.Exit(1)
