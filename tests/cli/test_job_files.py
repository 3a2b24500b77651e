from pathlib import Path

import pytest

from tunefarm.core.config import farm_config, results_folder
from tunefarm.core.errors import InputError
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.job_file import changed_settings, job_defaults, settle, state_job

ROOT = Path(__file__).parents[2]


def settled(model="job.toml", **flags):
    return settle(state_job(model, flags))


def test_each_layer_overrides_those_below_it(here, monkeypatch):
    def tracker(**flags):
        return settled(key="k", **flags).tracker

    Path("job.toml").write_text('model = "yolov3-tiny"')
    assert tracker() == "127.0.0.1:9190"
    Path("tunefarm.toml").write_text('tracker = "config:1"\n[job]\ntrials = 1\nseed = 1\nrepeats = 1')
    assert tracker() == "config:1"
    Path("job.toml").write_text('model = "yolov3-tiny"\ntracker = "file:2"\ntrials = 2\nseed = 2')
    assert tracker() == "file:2"
    monkeypatch.setenv("TVM_TRACKER_HOST", "environment")
    monkeypatch.setenv("TVM_TRACKER_PORT", "3")
    assert tracker() == "environment:3"
    assert tracker(tracker="flag:4") == "flag:4"
    settings = settled(key="k", trials=0)
    assert (settings.trials, settings.seed, settings.repeats, settings.priority) == (0, 2, 1, 1)


def test_a_server_address_overrides_a_key_from_below(here):
    Path("tunefarm.toml").write_text('[job]\nkey = "nano"')
    settings = settled("net.cfg", server_address="board:9090")
    assert (settings.key, settings.tracker, settings.server_address) == (None, None, "board:9090")


def test_paths_start_at_the_file_that_names_them(here, monkeypatch):
    Path("team").mkdir()
    Path("team/job.toml").write_text('model = "a.cfg"\nweights = "w/a.weights"\ninput_shape = [1, 3, 64, 32]')
    Path("team/farm.toml").write_text('results = "out"\n[daemon]\ntoken_file = "token"')
    monkeypatch.setenv("TUNEFARM_CONFIG", "team/farm.toml")
    spec = state_job("team/job.toml", {}).spec
    assert (spec.source, spec.weights, spec.input_shapes) == ("team/a.cfg", "team/w/a.weights", {"": (1, 3, 64, 32)})
    assert state_job("team/job.toml", {"weights": "mine.weights"}).spec.weights == "mine.weights"
    assert (results_folder(), farm_config().daemon.token_file) == (Path("team/out"), "team/token")


@pytest.mark.parametrize("weights", ["published", "https://example.com/a.weights"])
def test_a_download_is_not_taken_for_a_path(here, weights):
    Path("job.toml").write_text(f'model = "yolov3-tiny"\nweights = "{weights}"')
    spec = state_job(str(here / "job.toml"), {}).spec
    assert (spec.source, spec.weights) == ("yolov3-tiny", weights)


def test_files_saved_on_windows_read_the_same(here):
    Path("job.toml").write_bytes(b'\xef\xbb\xbfmodel = "yolov3"\r\ntime_limit = "10m"\r\n')
    Path("tunefarm.toml").write_bytes(b"\xef\xbb\xbf[job]\r\nseed = 7\r\n")
    assert settled() == JobSettings(time_limit=600, seed=7)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("job.toml", "trials = 5", "model: Field required"),
        ("job.toml", 'model = "m"\ntrails = 5', r"trails is not a setting\. The settings are .*trials"),
        ("job.toml", 'model = "m"\ntrials = true', "trials: it cannot be true"),
        ("job.toml", 'model = "m"\ntrials = ', "not valid TOML"),
        ("job.toml", 'model = "m"\nformat = 2', "Upgrade tunefarm"),
        ("job.toml", 'model = "m"\ntracker = "lab:9190"', "but no key"),
        ("tunefarm.toml", "[job]\npriority = 11", r"tunefarm.toml, \[job\]: priority"),
        ("tunefarm.toml", "[daemon]\nprot = 1", r"daemon.prot is not a setting\. The settings are host, port"),
        ("tunefarm.toml", '[[webhooks]]\nurl = "ftp://a"', "webhooks.0.url"),
        ("tunefarm.toml", 'tracker = "lab"', "tunefarm.toml: tracker: 'lab' is not an address"),
    ],
)
def test_a_wrong_file_is_refused_by_field(here, file, text, message):
    Path("job.toml").write_text('model = "m"')
    Path(file).write_text(text)
    with pytest.raises(InputError, match=message):
        settled()


def test_a_resumed_job_keeps_its_tracker_unless_told(here, monkeypatch):
    monkeypatch.setenv("TVM_TRACKER_HOST", "elsewhere")
    settings = JobSettings(key="a", tracker="lab:1")
    assert changed_settings(settings, {"time_limit": "2m"}) == JobSettings(key="a", tracker="lab:1", time_limit=120)
    assert changed_settings(settings, {"key": "b"}).tracker == "lab:1"
    assert changed_settings(JobSettings(), {"key": "b"}).tracker == "elsewhere:9190"


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.toml")), ids=lambda path: path.name)
def test_the_example_jobs_can_be_submitted(run, path):
    status = run("submit", path, "--detach", "--json").json
    assert status["tasks"]
    assert status["state"] == ("queued" if status["trials_budget"] else "done")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_example_configs_load(monkeypatch, path):
    monkeypatch.setenv("TUNEFARM_CONFIG", str(path))
    assert results_folder().is_absolute()
    assert job_defaults()["early_stopping"] > 0
