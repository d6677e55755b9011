"""Taking up the job in an output folder. Only the first process looks at the folder."""

import json
import logging
from pathlib import Path
from typing import Any

from edgewise.data.errors import InputError, counted
from edgewise.tasks.loading import assemble
from edgewise.tasks.settings import Settings
from edgewise.training.checkpoint import Checkpoint, unfinished_job
from edgewise.training.devices import choose_device
from edgewise.training.folder import MANIFEST, check_destination, read_folder, read_manifest
from edgewise.training.processes import exchange, from_first, team

log = logging.getLogger(__name__)


def saved_job(settings: Settings) -> dict[str, Any] | None:
    """The description of the job being resumed, finished or not, if there is one."""
    job = None
    if team().first and settings.out is not None and (settings.resume or team().restarted):
        job = unfinished_job(Path(settings.out))
        if job is None and not settings.overwrite:  # a model to replace may be of other data
            job = _finished_job(Path(settings.out))
    return exchange(job, "saved job")[0]


def open_checkpoint(job: dict[str, Any], settings: Settings) -> tuple[Checkpoint | None, Any]:
    """The checkpoint, if this process writes one, and the job's model, if it is already saved."""
    checkpoint, saved = None, None
    if team().first and settings.out is not None:
        folder = Path(settings.out)
        checkpoint = Checkpoint(folder, job, overwrite=settings.overwrite)
        # A job that torchrun restarts before its first save still means to replace another's.
        replacing = settings.overwrite and unfinished_job(folder) != job
        if (settings.resume or (team().restarted and not replacing)) and _resume(checkpoint):
            saved = read_folder(folder)
            checkpoint.remove()
    if not exchange(saved is not None, "resume")[0]:
        return checkpoint, None
    manifest, files = saved or ({}, {})
    manifest = json.loads(from_first(json.dumps(manifest).encode()))
    files = {name: from_first(files.get(name, b"")) for name in manifest["files"]}
    return None, assemble(Path(settings.out or ""), manifest, files, choose_device(settings.device))


def _finished_job(folder: Path) -> dict[str, Any] | None:
    try:
        return read_manifest(folder)["training"]["job"]
    except (InputError, KeyError):
        return None


def _resume(checkpoint: Checkpoint) -> bool:
    """Take up the saved runs. Return whether the folder's model is this job's, and all written."""
    folder = checkpoint.path.parent
    found = checkpoint.resume()
    done = _finished_job(folder) == checkpoint.job
    if done and not found:
        log.info(f"The run in {folder} has already finished.")
        return True
    checkpoint.overwrite |= done  # the run stopped between saving its model and its report
    if (folder / MANIFEST).exists():
        check_destination(folder, overwrite=checkpoint.overwrite)
    epochs = sum(len(run.record["history"]) for run in checkpoint.runs.values())
    resuming = f"Resuming after {counted(epochs, 'epoch')}."
    log.info(resuming if found else "No epoch was saved: starting anew.")
    return False
