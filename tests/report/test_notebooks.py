import nbformat
import pytest

from tests.report.conftest import NOTEBOOKS
from tunefarm import Results


def pictures(outputs, kind="image/png"):
    return sum(kind in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_holds_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_trial_latency_runs_a_real_job_in_an_empty_folder(first_look):
    folder, outputs = first_look
    status = Results(folder).job("first-look").status
    assert (status.state, status.trials_done, status.simulated) == ("done", 16, False)
    assert pictures(outputs) == 6


def test_the_cost_model_notebook_reads_the_jobs_that_are_there(run_notebook, synthetic):
    assert pictures(run_notebook("cost-model.ipynb", synthetic.folder)) == 2
    assert list(synthetic.jobs()["name"]) == ["synthetic", "three"]


def test_the_detection_notebook_goes_from_a_job_to_a_picture(run_notebook, first_look):
    assert pictures(run_notebook("detections.ipynb", first_look[0]), "image/jpeg") == 1
    assert len(Results(first_look[0]).jobs()) == 1
