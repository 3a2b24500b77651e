"""Short forms of the fault and scale benchmarks."""

from benchmarks import faults, scale
from tests.farm.conftest import network
from tests.rig.farm import Rig
from tunefarm.core.model import ModelSpec


def test_a_job_survives_every_kind_of_fault(tmp_path):
    (tmp_path / "net.cfg").write_text(network(depth=3))
    report = faults.run(tmp_path, ModelSpec(str(tmp_path / "net.cfg")), faults=8, outages=1, gap_s=0.5, seed=1)
    assert set(report.faults) == set(faults.KINDS)
    assert report.boards_lost >= 3


def test_many_boards_all_get_work_and_a_large_job_resumes(tmp_path):
    model = ModelSpec("yolov3-tiny", input_shapes={"": (1, 3, 96, 96)})
    with Rig(tmp_path / "rig") as rig:
        tracker = rig.tracker().address
        scale.make_job(tmp_path / "busy", tracker, model, 0)
        assert 0 < scale.busy_share(tmp_path / "busy", tracker, boards=32, trial_s=0.5, window_s=2) <= 1
        assert scale.costs_at(tmp_path, tracker, model, stored=2000, trials=20)["stored"] == 2000
