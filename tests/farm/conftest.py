import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.farm.synthetic import SyntheticFarm
from tests.rig.farm import Rig
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.driver import drive
from tunefarm.farm.jobs.submit import create_job
from tunefarm.store import jobs
from tunefarm.store.database import Database
from tunefarm.store.events import list_events
from tunefarm.store.status import job_status
from tunefarm.store.trials import all_trials

_keys = (f"key{number}" for number in itertools.count())


def network(side=32, depth=5):
    """With fewer than its five layers, it has no head."""
    layers = [(16, 3), (64, 3), (64, 3), (64, 3), (18, 1)]
    convs = "".join(f"[convolutional]\nfilters={n}\nsize={k}\npad=1\nactivation=leaky\n" for n, k in layers[:depth])
    yolo = "[yolo]\nmask=0,1,2\nanchors=4,4,8,8,16,16\nclasses=1\nnum=3\n"
    return f"[net]\nwidth={side}\nheight={side}\nchannels=3\n{convs}{yolo * (depth == len(layers))}"


class Lab:
    """A results folder and a key of synthetic boards."""

    def __init__(self, database, farm):
        self.database, self.farm = database, farm
        self.stop = threading.Event()
        self.threads = ThreadPoolExecutor(4)

    def submit(self, side=32, **settings):
        cfg = self.database.folder / "net.cfg"
        cfg.write_text(network(side))
        settings = JobSettings(key=self.farm.key, tracker=str(self.farm.address), **settings)
        return create_job(self.database, ModelSpec(str(cfg)), settings, None)

    def start(self, job, **building):
        return self.threads.submit(drive, self.database, job, stop=self.stop, parts=self.farm.parts(**building))

    def run(self, job, **building):
        return self.start(job, **building).result(timeout=120)

    def job(self, job):
        return jobs.find_job(self.database, job.id)

    def status(self, job):
        return job_status(self.database, self.job(job))

    def trials(self, job, kinds=("search",)):
        return list(all_trials(self.database, job.id, kinds))

    def events(self, job, kind):
        return [event.message for event in list_events(self.database, job.id) if event.kind == kind]

    def close(self):
        self.stop.set()
        self.threads.shutdown()


@pytest.fixture(scope="module")
def tracker_address(tmp_path_factory, quick_polls):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig.tracker().address


@pytest.fixture
def lab(tmp_path, tracker_address):
    with (
        Database(tmp_path, "create") as database,
        closing(SyntheticFarm(tracker_address, next(_keys))) as farm,
        closing(Lab(database, farm)) as lab,
    ):
        yield lab
