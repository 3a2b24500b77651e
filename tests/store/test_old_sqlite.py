"""Ubuntu 20.04 has SQLite 3.31, from before RETURNING."""

import sys

from tests.conftest import ROOT, TOOLS, require
from tests.device.runtime.bundles import call
from tunefarm.sim.kernels import THIS_CPU
from tunefarm.target.cross_compiler import link_shared

ON_IT = (
    "tests/store/test_database.py",
    "tests/farm/tuning/test_speed_up.py::test_the_interval_holds_a_planted_gain_through_lost_links",
    "tests/report/test_series.py",
)


def test_jobs_run_and_are_read_on_sqlite_3_30(tmp_path):
    library = TOOLS / "sqlite330" / "lib" / "libsqlite3.so.0"
    require(library.exists(), "SQLite 3.30")
    # Python's module may be linked against two later functions, which tunefarm never calls.
    (tmp_path / "later.c").write_text("void sqlite3_serialize(void) {} void sqlite3_deserialize(void) {}")
    (tmp_path / "later.so").write_bytes(link_shared(THIS_CPU, [tmp_path / "later.c"]))
    old = {"LD_PRELOAD": f"{library} {tmp_path / 'later.so'}"}
    version = call(sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)", env=old).stdout
    require(version.startswith("3.30."), "a Python that loads SQLite as a shared library")
    call(sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "runs", *ON_IT, cwd=ROOT, env=old)
