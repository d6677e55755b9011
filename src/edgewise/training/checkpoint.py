"""The state of an unfinished training job, from which `--resume` carries on.

Each epoch's random numbers depend on the seed and its number alone, so a job that starts again from
any saved epoch ends with the same weights. One file holds every run, and is replaced in one step.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from edgewise.data.errors import InputError
from edgewise.data.writing import remove_partial_files, write_atomically
from edgewise.training.processes import exchange, from_first, team

CHECKPOINT = "edgewise-checkpoint.safetensors"

_LEAST_SECONDS_BETWEEN = 1.0
_WORK_PER_SAVE = 50  # train this many times as long as a save took, so that saving costs 2%


@dataclass(frozen=True)
class RunState:
    """One network's training after some epoch. `record` is what JSON can hold."""

    tensors: dict[str, Tensor]
    record: dict[str, Any]


def first_state(state: RunState | None) -> RunState | None:
    """The first process's state, in every process, so that they need not share a disk."""
    if team().size == 1:
        return state
    if (record := exchange(state and state.record, "state")[0]) is None:
        return None
    content = from_first(safetensors.torch.save(state.tensors) if state else b"")
    return RunState(safetensors.torch.load(content), record)


def digest(parts: Iterable[Any]) -> str:
    """A short hash of arrays, and of values that JSON can hold."""
    hashed = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        hashed.update(json.dumps(part.shape if is_array else part, sort_keys=True).encode())
        hashed.update(part.tobytes() if is_array else b"")
    return hashed.hexdigest()[:16]


class Checkpoint:
    """The runs of one job. `job` maps each thing that decides the weights to its value or hash."""

    def __init__(self, folder: Path, job: dict[str, Any], *, overwrite: bool) -> None:
        self.path, self.job = folder / CHECKPOINT, job
        self.overwrite = overwrite
        """Whether the job, when it began, was allowed to replace the folder's model."""
        self.runs: dict[str, RunState] = {}
        self._next_save = 0.0

    def resume(self) -> bool:
        """Read the saved runs, if there are any."""
        if not self.path.exists():
            return False
        advice = "Use --overwrite instead of --resume to start again."
        try:
            with safe_open(self.path, "pt") as file:
                saved = json.loads(file.metadata()["edgewise"])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            changed = [name for name, value in self.job.items() if saved["job"].get(name) != value]
            for run, record in saved["runs"].items():
                self.runs[run] = RunState(within(tensors, run), record)
            self.overwrite |= saved["overwrite"]
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is truncated or altered. {advice}") from error
        if changed:
            raise InputError(
                f"The unfinished run in {self.path.parent} differs from this one in "
                f"{' and '.join(changed)}. Repeat its command. {advice}"
            )
        return True

    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self) -> None:
        start = time.monotonic()
        tensors: dict[str, Tensor] = {}
        for run, state in self.runs.items():
            tensors |= under(run, state.tensors)
        records = {run: state.record for run, state in self.runs.items()}
        header = json.dumps({"job": self.job, "overwrite": self.overwrite, "runs": records})
        write_atomically(self.path, safetensors.torch.save(tensors, {"edgewise": header}))
        end = time.monotonic()
        self._next_save = end + max(_LEAST_SECONDS_BETWEEN, _WORK_PER_SAVE * (end - start))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        remove_partial_files(self.path.parent)


def unfinished_job(folder: Path) -> dict[str, Any] | None:
    """The job of the folder's checkpoint, if it has one that can be read."""
    try:
        with safe_open(folder / CHECKPOINT, "pt") as file:
            return json.loads(file.metadata()["edgewise"])["job"]
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        return None


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The inverse of `under`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
