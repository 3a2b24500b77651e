"""Job files, and what a submission comes to once flags, environment, job file and farm config have had their say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefarm.core.config import check, config_path, farm_config, path_beside, read_toml, tracker_address
from tunefarm.core.errors import InputError
from tunefarm.core.settings import JobSettings
from tunefarm.farm.jobs.options import JobFile
from tunefarm.models.options import is_download

_PLACES = ("key", "server_address")


def _over(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """A key and a server address answer the same question, so either one overrides both."""
    replaced = _PLACES if any(place in upper for place in _PLACES) else ()
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}


def read_job_file(path: Path) -> JobFile:
    job = check(JobFile, read_toml(path), path)
    paths = {}
    if Path(job.model).suffix:
        paths["model"] = path_beside(path, job.model)
    if job.weights and not is_download(job.weights):
        paths["weights"] = path_beside(path, job.weights)
    if job.samples:
        paths["samples"] = path_beside(path, job.samples)
    if isinstance(job.names, str) and job.names != "coco":
        paths["names"] = path_beside(path, job.names)
    return job.model_copy(update=paths)


def state_job(model: str, flags: Mapping[str, Any]) -> JobFile:
    """`model` may be a job file. `flags` are fields of JobFile, and None where the user said nothing."""
    stated: dict[str, Any] = {"model": model}
    if model.lower().endswith(".toml"):
        stated = read_job_file(Path(model)).model_dump(exclude_unset=True)
    given = {name: value for name, value in flags.items() if value is not None}
    job = check(JobFile, _over(stated, given))
    job._tracker_is_from_file = "tracker" not in given
    return job


def state_jobs(model: str, flags: Mapping[str, Any]) -> list[JobFile]:
    """A job for each of the keys that `flags` list. Where there are several, a stated name gets the key added."""
    jobs = [state_job(model, {**flags, "key": key}) for key in dict.fromkeys(flags.get("key", [None]))]
    if len(jobs) == 1:
        return jobs
    return [job.model_copy(update={"name": f"{job.name}-{job.key}"}) if job.name else job for job in jobs]


def job_defaults() -> dict[str, Any]:
    return check(JobSettings, farm_config().job, f"{config_path()}, [job]").model_dump(exclude_unset=True)


def settle(job: JobFile) -> JobSettings:
    """The job's settings, with what it leaves out filled in."""
    stated = job.model_dump(include=set(JobSettings.model_fields), exclude_unset=True)
    values = _over(job_defaults(), stated)
    if values.get("key"):
        flag = None if job._tracker_is_from_file else job.tracker
        values["tracker"] = str(tracker_address(flag, values.get("tracker")))
    elif job.tracker and not values.get("server_address") and values.get("trials") != 0:
        raise InputError(
            f"The tracker {job.tracker} is given, but no key. Add --key to say which of its boards to use, "
            "or leave the tracker out to tune for this machine."
        )
    else:
        values.pop("tracker", None)
    settings = check(JobSettings, values, "The job's settings")
    if job.samples and settings.precision == "float32":
        raise InputError("--samples calibrates int8 or checks float16. Add --precision int8 or --precision float16.")
    if job.max_loss and settings.precision != "int8":
        raise InputError("--max-loss bounds what int8 may lose. Add --precision int8, or leave it out.")
    return settings


def changed_settings(settings: JobSettings, changes: Mapping[str, Any]) -> JobSettings:
    """The settings of a resumed job. It keeps its tracker unless told."""
    changed = check(JobSettings, _over(settings.model_dump(), changes))
    if any(place in changes for place in _PLACES):
        return changed.model_copy(update={"tracker": str(tracker_address(changed.tracker)) if changed.key else None})
    return changed
