from tests.farm.synthetic import SyntheticBoard
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs import control
from tunefarm.farm.tuning.restore import restore
from tunefarm.search.cost_model import CostModel
from tunefarm.store import jobs


def has_borrowed_hints(progress):
    """Beyond the one that each variant always has."""
    return len(progress.hints) > len({one.variant for one in progress.space.starters()})


def test_the_histories_of_two_precisions_never_mix(lab, monkeypatch):
    lab.farm.add(SyntheticBoard("a"))
    single = lab.submit(trials=12)
    lab.run(single)
    taught = []
    monkeypatch.setattr(CostModel, "add", lambda _, example: taught.append(example))

    def restored(**settings):
        job = lab.submit(**settings)
        jobs.set_device(lab.database, job.id, lab.job(single).device)
        return restore(lab.database, lab.job(job))

    half = restored(precision="float16")
    assert not half.tasks.keys() & {task.workload for task in jobs.job_tasks(lab.database, single.id)}
    assert not (taught or any(has_borrowed_hints(one) or one.seen for one in half.tasks.values()))
    assert any(has_borrowed_hints(one) for one in restored(side=16).tasks.values()) and taught


def test_a_job_gives_its_advice_once_it_has_a_device_and_never_again(lab, monkeypatch):
    monkeypatch.setattr(JobSettings, "precision_advice", lambda _, device: device and "Try float16.")
    lab.farm.add(SyntheticBoard("a"))
    job = lab.submit(trials=0)
    lab.run(job)
    lab.run(control.resume(lab.database, job, {"trials": 1}))
    assert lab.events(job, "note").count("Try float16.") == 1
