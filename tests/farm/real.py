"""A results folder whose board is a real agent, with the real compiler in this process for tests to change."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.farm.conftest import Lab
from tunefarm.core.model import ModelSpec
from tunefarm.core.settings import JobSettings
from tunefarm.farm.builders.local import Builders
from tunefarm.farm.jobs import control, export
from tunefarm.farm.jobs.driver import drive
from tunefarm.farm.jobs.options import ExportOptions
from tunefarm.farm.jobs.submit import create_job
from tunefarm.farm.tuning.loop import Parts


class BuildersHere(ThreadPoolExecutor, Builders):
    def __init__(self, *_):
        super().__init__(1)
        self.workers = 1


class RealLab(Lab):
    def __init__(self, database, rig, env=None):
        super().__init__(database, None)
        self.tracker = rig.tracker()
        self.agent = rig.agent("board", self.tracker, env=env or {"TUNEFARM_CPU_ONLY": "1"})

    def submit(self, model, **settings):
        path = self.database.folder / "net.onnx"
        path.write_bytes(model.onnx)
        settings = JobSettings(key="board", tracker=str(self.tracker.address), min_sample_ms=1, **settings)
        return create_job(self.database, ModelSpec(str(path)), settings, None)

    def start(self, job, builders=BuildersHere):
        return self.threads.submit(drive, self.database, job, stop=self.stop, parts=Parts(builders=builders))

    def resume(self, job, **changes):
        return self.run(control.resume(self.database, job, changes))

    def export(self, job, **options):
        """The bundle's folder, its graph, and the warnings."""
        folder = self.database.folder / "bundle"
        warnings = export.export_job(self.database, self.job(job), folder, ExportOptions(**options))
        return folder, json.loads((folder / "graph.json").read_text()), warnings
