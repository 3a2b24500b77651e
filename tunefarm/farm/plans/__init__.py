"""A job's plan, which every job has."""

from tunefarm.core.records import Job
from tunefarm.store import jobs
from tunefarm.store.database import Database


def job_plan(database: Database, job: Job) -> str:
    """The job's plan as JSON. A job of database format 1 is given one here, the first time that it is needed."""
    if stored := jobs.job_plan(database, job.id):
        return stored
    # Deferred, because onnx is slow to import.
    from tunefarm.farm.plans.migration import migrate

    return migrate(database, job)
