"""The options that every kind of training takes, checked before any file is read."""

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch

from edgewise.data.errors import InputError, listing
from edgewise.data.splits import Method
from edgewise.data.targets import Task
from edgewise.report.pages import REPORT, is_our_page
from edgewise.training.checkpoint import CHECKPOINT
from edgewise.training.devices import Precision, check_precision, choose_device
from edgewise.training.folder import check_destination
from edgewise.training.launch import take_local_gpu
from edgewise.training.loop import Epoch
from edgewise.training.processes import team

# torch and NumPy both accept any seed below this.
_SEED_LIMIT = 2**63


class Options(TypedDict, total=False):
    """The keywords that every `train_*` function takes. Without `out`, nothing is saved."""

    out: str | os.PathLike[str] | None
    overwrite: bool
    resume: bool
    model: str | None
    fine_tune: str | os.PathLike[str] | None
    ensemble: int
    task: Task | None
    split: Method | None
    split_column: str | None
    time: str | None
    epochs: int | None
    seed: int
    device: str | torch.device | None
    precision: Precision
    on_epoch: Callable[[Epoch], None] | None


@dataclass(frozen=True)
class Settings:
    """`Options` with their defaults."""

    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    resume: bool = False
    model: str | None = None
    fine_tune: str | os.PathLike[str] | None = None
    ensemble: int = 1
    task: Task | None = None
    split: Method | None = None
    split_column: str | None = None
    time: str | None = None
    epochs: int | None = None
    seed: int = 0
    device: str | torch.device | None = None
    precision: Precision = "float32"
    on_epoch: Callable[[Epoch], None] | None = None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("ensemble", 1), ("seed", 0)):
            object.__setattr__(self, name, as_count(f"--{name}", getattr(self, name), least))
        if self.seed >= _SEED_LIMIT:
            raise InputError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.model is not None and self.fine_tune is not None:
            raise InputError("--fine-tune keeps the saved model's network: leave out --model.")
        device = choose_device(self.device)
        if team().size > 1:
            take_local_gpu(device)
        check_precision(self.precision, device)
        if not team().first:
            return  # it writes nothing, and may have another disk
        if self.out is not None:
            self._check_folder(Path(self.out))
        elif self.resume:
            raise InputError("--resume needs the folder of the unfinished run: give it as `out`.")

    def _check_folder(self, folder: Path) -> None:
        # Whether --resume may replace a model is known only once the data has been read.
        may_be_used = self.overwrite or self.resume or team().restarted
        check_destination(folder, overwrite=may_be_used)
        if (folder / CHECKPOINT).exists() and not may_be_used:
            raise InputError(
                f"{folder} holds an unfinished run. Use --resume to finish it, or --overwrite to "
                "start again."
            )
        if (folder / REPORT).exists() and not is_our_page(folder / REPORT):
            raise InputError(
                f"{folder / REPORT} was not written by edgewise. Choose another folder."
            )

    def check_model(self, choices: Sequence[str]) -> None:
        if self.model is not None and self.model not in choices:
            raise InputError(f"--model must be one of {listing(choices)}, not {self.model!r}.")


def as_count(flag: str, count: int | None, least: int = 1) -> int | None:
    """The count as a plain int, which JSON can hold, if it is any kind of whole number."""
    if count is None:
        return None
    if not hasattr(count, "__index__") or count < least:
        raise InputError(f"{flag} must be {least} or more, and a whole number, not {count!r}.")
    return operator.index(count)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    if names is None:
        return []
    return [*map(str, [names] if isinstance(names, str | int) else names)]
