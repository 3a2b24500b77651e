from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from sqlalchemy import update

import tunefarm
from tests.report.histories import TRICKY, History, tricky
from tunefarm.core.model_timing import ModelTiming
from tunefarm.core.runner import Sensors
from tunefarm.report.pages import findings
from tunefarm.report.pages.render import job_context
from tunefarm.report.plots import figures
from tunefarm.report.plots.roofline import plot_roofline
from tunefarm.store import schema

pytestmark = pytest.mark.filterwarnings("error")
PLOTS = [name for name in tunefarm.__all__ if name.startswith("plot_")]


def call(name, job, **options):
    return getattr(tunefarm, name)([job, job] if name == "plot_comparison" else job, **options)


def axes():
    return Figure().add_subplot()


def words(ax):
    return "\n".join(text.get_text() for text in ax.figure.findobj(Text))


def drawn_words(svg):
    return "\n".join(ElementTree.fromstring(svg).itertext())


@pytest.fixture
def _text_as_text():
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        yield


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_uses_the_given_axes_or_its_own_and_says_simulated(synthetic, name):
    job, ax, before = synthetic.job("synthetic"), axes(), dict(matplotlib.rcParams)
    assert call(name, job, ax=ax) is ax and not pyplot.get_fignums()
    assert "simulated" in words(ax)
    own = call(name, synthetic.job("three"))
    assert pyplot.get_fignums() == [own.figure.number]
    pyplot.close(own.figure)
    assert dict(matplotlib.rcParams) == before


def test_a_tasks_plot_shows_each_trial_the_best_so_far_and_failures(history):
    history.defaults()
    for latency_ms in (20, None, 5, 7):
        history.trial("a", latency_ms)
    ax = tunefarm.plot_trials(history.read(), "a", ax=axes())
    failed, timed, best, default = ax.lines
    assert list(failed.get_xdata()) == [2]
    assert timed.get_xydata().tolist() == [[0, 10], [1, 20], [3, 5], [4, 7]]
    assert list(best.get_ydata()) == [10, 10, 10, 5, 5] and default.get_ydata()[0] == 10
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "latency (ms)")


def test_kernel_bars_count_each_call(history):
    history.defaults().trial("a", 5)
    ax = tunefarm.plot_kernels(history.read(), ax=axes())
    assert [bar.get_width() for bar in ax.patches] == [8, 10, 8, 5]
    assert "5.00 ms · 38% · 2.0× · 20.0 GFLOPS" in words(ax) and "b (2 calls)" in words(ax)


def test_every_view_names_the_layer_that_is_slowest_inside_the_model(history):
    history.defaults(a_ms=30).profile([("a", 4), ("b", 3), ("b", 3)]).finish(ModelTiming(5))
    job = history.read()
    assert job.tasks[["share", "in_model_ms"]].to_numpy().tolist() == [[0.4, 2], [0.6, 3]]
    assert findings.on_time(job)[0] == "The slowest layer is b (2 calls), with 60% of the whole model's time."
    assert [bar.get_width() for bar in tunefarm.plot_kernels(job, ax=axes()).patches] == [3, 2]
    roofline = plot_roofline(job, ax=axes())
    assert [text.get_text() for text in roofline.get_legend().get_texts()][:2] == ["b, 60%", "a, 40%"]


def test_a_profile_of_other_kernels_ranks_nothing(history):
    job = history.defaults().profile([("merged", 4)]).finish(ModelTiming(5)).read()
    assert findings.on_time(job)[0] == "The slowest layer is a, with 56% of the sum of kernels."
    assert "merged" not in words(plot_roofline(job, ax=axes()))


def test_a_layer_that_was_merged_away_has_no_time(history, database):
    history.defaults().trial("b", 3)
    with database.writing() as connection:
        connection.execute(update(schema.tasks).where(schema.tasks.c.workload == "b").values(weight=0))
    job = history.read()
    assert [label.get_text() for label in tunefarm.plot_kernels(job, ax=axes()).get_yticklabels()] == ["a"]
    assert [task["run_ms"] for task in job_context(job)["tasks"]] == [10, None]


def test_the_best_so_far_runs_through_the_trials_though_a_later_timing_was_slower(history):
    history.defaults().trial("a", 2)
    history.time_again("a", {3: 7})
    _, _, best, _, chosen = tunefarm.plot_trials(history.read(), "a", ax=axes()).lines
    assert (list(best.get_ydata()), list(chosen.get_ydata())) == ([10, 2], [7])


def test_a_narrow_figure_holds_all_its_words_at_a_size_that_can_be_read(database, monkeypatch):
    names = ("depthwise 3×3/2 1024 @112×112 +add, pointwise 1024→2048 @56×56", "b")
    history = History(database, "a-job-with-a-name-that-is-rather-long", names, "nano-on-the-top-shelf")
    history.state(0, "running")
    history.defaults(1234, 400).trial("a", 900, predicted_ms=800, sensors=Sensors(temp_c=61, throttled=True))
    history.event(5, "board_lost", "cable", "board")
    history.profile([(names[0], 900), ("b", 400), ("b", 400)]).finish(
        ModelTiming(1700, (1600, 1800), 2000, 1.2, (1, 2))
    )
    job = history.read()
    drawn = []
    draw_text = Text.draw

    def record(text, renderer):
        draw_text(text, renderer)
        if text.get_visible() and text.get_text().strip():
            drawn.append(text)

    monkeypatch.setattr(Text, "draw", record)
    for name in figures.FIGURES:
        drawn.clear()
        figures.draw(job, name, narrow=True)
        page = drawn[0].figure.bbox
        for text in set(drawn):
            box = text.get_window_extent()
            assert box.x0 >= 0 and box.x1 <= page.x1 and box.y0 >= 0 and box.y1 <= page.y1, (name, text)
            assert text.get_fontsize() / 72 * text.figure.dpi * 348 / page.width >= 12, (name, text)


def test_an_outage_is_shaded_where_it_happened(history):
    history.state(0, "running")
    history.defaults()
    for at_s, state in ((10, "waiting"), (40, "running"), (50, "done")):
        history.state(at_s, state)
    ax = tunefarm.plot_progress(history.read(), "time", ax=axes())
    (shade,) = ax.collections
    assert shade.get_paths()[0].get_extents().intervalx.tolist() == [10, 40]
    assert ax.get_xlabel() == "wall time (s)"


def test_wrong_arguments_name_the_right_ones(history):
    with pytest.raises(tunefarm.InputError, match="Its tasks are: a; b"):
        tunefarm.plot_trials(history.read(), "c")
    with pytest.raises(tunefarm.InputError, match="'trials' or 'time'"):
        tunefarm.plot_progress(history.read(), "hours")


@pytest.mark.usefixtures("_text_as_text")
def test_a_job_with_nothing_in_it_says_so(database):
    job = History(database, device=None).read()
    for name in figures.FIGURES:
        assert "no board yet · queued, 0 of 100 trials" in drawn_words(figures.draw(job, name, "svg"))
    assert "No timings yet." in drawn_words(figures.draw_comparison([job, job], "time", "svg"))


def test_a_job_whose_every_trial_failed_says_so(history):
    history.defaults(None, None).trial("a", None)
    history.state(9, "failed", "No schedule works.")
    job = history.read()
    found = {name: words(call(name, job, ax=axes())) for name in PLOTS}
    assert "every trial failed" in found["plot_trials"] and "No schedule works." in found["plot_progress"]


def test_a_partly_timed_model_is_not_passed_off_as_whole(history):
    history.trial("a", 5)
    assert "1 of 2 tasks" in words(call("plot_progress", history.read(), ax=axes()))
    assert "1 of 2 tasks" in words(call("plot_comparison", history.read(), ax=axes()))


@pytest.mark.usefixtures("_text_as_text")
def test_names_stay_text_in_every_figure(database):
    job = tricky(database).read()
    for name in figures.FIGURES:
        assert TRICKY in drawn_words(figures.draw(job, name, "svg"))
    assert TRICKY in drawn_words(figures.draw_comparison([job, job], "trials", "svg"))


def test_plot_writes_every_figure(cli, synthetic, tmp_path):
    listed = cli("plot", "three", "-o", tmp_path / "new", "--results", synthetic.folder).stdout.split()
    assert listed == [str(tmp_path / "new" / f"{name}.png") for name in figures.FIGURES]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in (tmp_path / "new").iterdir())


def test_plot_compares_several_jobs(cli, synthetic, tmp_path):
    cli("plot", "three", "1", "--format", "svg", "-o", tmp_path, "--results", synthetic.folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["comparison-time.svg", "comparison.svg"]


def test_plot_names_a_place_that_cannot_be_written(cli, synthetic, tmp_path):
    (tmp_path / "file").write_text("kept")
    done = cli("plot", "three", "-o", tmp_path / "file", "--results", synthetic.folder, status=2)
    assert "file is a file" in done.stderr and (tmp_path / "file").read_text() == "kept"
