from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import tunefarm
from tests.report.histories import TRICKY, History, tricky
from tunefarm.report.plots import figures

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
    assert "5.00 ms · 2.0× · 20.0 GFLOPS" in words(ax) and "b (2 calls)" in words(ax)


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
