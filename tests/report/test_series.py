import numpy as np
import pytest

from tests.report.histories import History
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.records import TrialKind
from tunefarm.core.runner import Sensors
from tunefarm.report.data import quantities, series, timeline
from tunefarm.report.data.sparkline import sparkline
from tunefarm.report.data.verdicts import improvement, speed_up
from tunefarm.report.pages import findings
from tunefarm.store.ownership import owning


def curve(job):
    return series.model_curve(job.trials, job.tasks)[["trial", "model_ms"]].to_numpy().tolist()


def spans(job):
    return [(span.activity, span.start_s, span.end_s) for span in timeline.spans(job)]


def test_the_curve_sums_each_tasks_best_by_its_weight(history, database):
    history.defaults()
    for task, latency_ms in (("a", 12), ("b", 3), ("a", None), ("a", 6)):
        history.trial(task, latency_ms)
    job = history.read()
    assert curve(job) == [[0, 18], [0, 18], [1, 18], [2, 16], [3, 16], [4, 12]]
    assert job.status.latency_ms == 12
    assert sparkline(database, history.job).points == [(0, 100), (50, 88.89), (100, 66.67)]


def test_the_curve_starts_when_a_task_whose_default_failed_has_a_timing(history):
    history.defaults(b_ms=None)
    history.trial("a", 8)
    history.trial("b", 3)
    assert curve(history.read()) == [[2, 14]]


def test_timings_from_before_a_retarget_stay_out_of_the_curve(history):
    history.defaults().trial("a", 1)
    history.retarget()
    history.defaults(20, 8).trial("a", 15, TrialKind.RECHECK)
    job = history.read()
    assert curve(job) == [[1, 36], [1, 36], [1, 31]]
    assert "leave out 3 trials" in findings.on_trust(job)[-1]


def test_the_curve_never_passes_the_sum_that_status_gives(history, database):
    history.defaults().trial("a", 2)
    history.time_again("a", {int(history.read().trials["id"].iloc[-1]): 7})
    job = history.read()
    assert (curve(job)[-1], job.status.latency_ms) == ([1, 15], 15)


@pytest.mark.parametrize(
    ("build_s", "said"), [(4.6, ["So it takes about 9 builders to keep one board busy."]), (0.6, [])]
)
def test_slow_builds_are_pointed_out(history, build_s, said):
    history.trial("a", 10, phases_s={"build": build_s, "board": 0.5})
    assert [sentence for sentence in findings.on_time(history.read()) if "builders" in sentence] == said


@pytest.mark.parametrize(("model_ms", "explained"), [(18.5, False), (27, True)])
def test_a_whole_model_slower_than_its_kernels_is_explained(history, database, model_ms, explained):
    history.defaults().finish(ModelTiming(model_ms))
    assert ("Go by the whole model" in " ".join(findings.on_trust(history.read()))) == explained


@pytest.mark.parametrize(("samples_ms", "spread", "noisy"), [((9.9, 10.1), "2.0%", False), ((8, 12), "40.0%", True)])
def test_scattered_samples_are_pointed_out(history, samples_ms, spread, noisy):
    history.trial("a", 10, samples_ms=samples_ms)
    text = " ".join(findings.on_trust(history.read()))
    assert f"differed by {spread}" in text and ("too noisy" in text) == noisy


def test_spans_follow_the_states_and_find_a_killed_process(history):
    history.state(0, "running")
    for at_s in (1, 2, 3):
        history.trial("a", 5, at_s=at_s)
    for at_s, state in ((4, "waiting"), (500, "waiting"), (1000, "running")):
        history.state(at_s, state)
    for at_s in (1001, 1002, 5000, 5001):
        history.trial("a", 5, at_s=at_s)
    for at_s, state in ((5002, "paused"), (5010, "queued"), (5020, "running"), (5021, "done")):
        history.state(at_s, state)
    history.clock(9)
    job = history.read()
    assert (timeline.SILENT, 1002, 5000) in spans(job)
    expected = {timeline.TUNING: 9, timeline.WAITING: 996, timeline.SILENT: 3998, timeline.STOPPED: 18}
    assert timeline.wall_totals(job) == expected
    assert [(cost.name, cost.seconds) for cost in timeline.costs(job)[:2]] == [
        ("trials", 4),
        ("starting and finishing", 5),
    ]


def test_a_long_last_phase_is_tuning_and_the_tuning_time_is_that_of_status(history):
    history.state(0, "running")
    for at_s in range(1, 20):
        history.trial("a", 5, at_s=at_s)
    history.state(900, "done")
    history.clock(897)
    job = history.read()
    assert spans(job) == [(timeline.TUNING, 0, 900)]
    assert timeline.wall_totals(job) == {timeline.TUNING: job.status.elapsed_s}


def test_every_figure_means_the_same_by_default(history):
    history.defaults(a_ms=40).trial("a", 5)
    history.time_again("a", {1: 4, 3: 5})
    job = history.read()
    task = job.tasks.to_dict("records")[0]
    assert curve(job)[0][1] == job.status.baseline_ms == 12
    assert (
        series.task_curve(job, task)[["latency_ms", "best_ms"]].iloc[0].tolist() == [task["baseline_ms"]] * 2 == [4, 4]
    )


@pytest.mark.parametrize(
    ("figures", "short", "words"),
    [
        ((), "–", "no speed-up is known"),
        ((10, 1.0, (1.0, 1.0)), "none measured", "No gain was measured: its kernels are the default ones"),
        ((11, 1.1, (0.98, 1.23)), "none measured", "No gain was measured: 1.10× (95% interval 0.98 to 1.23)"),
        ((11, 1.1, (1.05, 1.15)), "1.10×", "Tuning gained 1.10× (95% interval 1.05 to 1.15), against 11.0 ms"),
        ((9, 0.9, (0.85, 0.95)), "0.90×", "Tuning made it slower"),
    ],
)
def test_only_the_whole_models_interval_makes_a_speed_up(history, figures, short, words):
    history.defaults().trial("a", 1)
    job = history.finish(ModelTiming(10, (9.5, 10.5), *figures)).read()
    assert speed_up(job.status) == short
    assert words in " ".join(findings.on_trust(job))


def test_a_wait_lasts_until_now_only_while_the_job_has_a_process(history):
    history.state(0, "running")
    history.state(10, "waiting")
    assert spans(history.read()) == [(timeline.TUNING, 0, 10)]
    with owning(history.job):
        job = history.read()
    assert spans(job)[-1] == (timeline.WAITING, 10, (job.read_at - timeline.started_at(job)).total_seconds())


def test_no_second_of_work_is_counted_twice(history):
    history.trial("a", 5, phases_s={"propose": 1, "build": 5, "build.link": 2, "board": 9, "board.run": 3})
    assert [(cost.group, cost.name, cost.seconds) for cost in timeline.costs(history.read())] == [
        ("search", "propose", 1),
        ("builders", "other", 3),
        ("builders", "link", 2),
        ("boards", "transfer and other", 6),
        ("boards", "run", 3),
    ]


def test_a_boards_lane_keeps_its_hottest_reading(history):
    history.state(0, "running")
    for at_s, temp_c in ((1, 50), (1.5, 80), (30, None)):
        history.trial("a", 5, at_s=at_s, sensors=Sensors(temp_c=temp_c, throttled=temp_c == 80))
    history.event(31, "board_lost", "cable", "board")
    job = history.read()
    _, counts, temps_c = timeline.board_activity(job, ["left"], 40)
    assert (counts[0, 1], temps_c[0, 1], counts[0, 30], counts.sum()) == (2, 80, 1, 3) and np.isnan(temps_c[0, 30])
    assert findings.on_boards(job)[:2] == ["1 board, with 1 fault.", "The hottest, left, reached 80 °C."]


@pytest.mark.parametrize(
    ("latencies_ms", "words"),
    [
        ([9, 9, 9], "too few results"),
        (
            [10, 10, 10, 5.5],
            "(1) took 25.0% off the sum of kernels, so more are likely to help. Still moving: a (45%).",
        ),
        ([5, 9, 9, 9], "took 0.0% off the sum of kernels, but with so few trials a task, more may well help. No task"),
        ([5] + [9] * 19, "(5) took 0.0% off the sum of kernels, so more are unlikely to help much. No task"),
    ],
)
def test_whether_more_tuning_is_worth_it(database, latencies_ms, words):
    history = History(database).defaults()
    for latency_ms in latencies_ms:
        history.trial("a", latency_ms)
    assert words in improvement(history.read().status)


def test_quantities():
    values = (0.001234, 12.34, 12345.6, 0, None, float("nan"))
    assert [quantities.number(value) for value in values] == ["0.00123", "12.3", "12,346", "0", "–", "–"]
    assert [quantities.duration(s) for s in (0, 0.02, 1.5, 600, 36000)] == ["0.0 s", "20 ms", "1.5 s", "10 min", "10 h"]
