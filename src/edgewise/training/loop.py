"""The training loop. It knows batches and a loss, and nothing of nodes or molecules."""

import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from edgewise.data.errors import InputError
from edgewise.training.checkpoint import Checkpoint, RunState, first_state, under, within
from edgewise.training.devices import Precision, autocast
from edgewise.training.processes import apart, exchange, lockstep, team
from edgewise.training.schedule import Schedule
from edgewise.training.sharing import SharedNetwork, Shuffle, in_shares

_MAX_GRADIENT_NORM = 1.0
# Overflow halves the scale and skips a step, and a step on a whole graph is an epoch: start low.
_FIRST_LOSS_SCALE = 1024.0

Loss = Callable[[Tensor, np.ndarray], Tensor]


class Batch(NamedTuple):
    """`network(*inputs)` has one row of outputs for each of the table rows `rows`."""

    inputs: tuple[Any, ...]
    rows: np.ndarray


class Batches(Protocol):
    """Yields batches that cover `rows` once: in order, or for training as `shuffle` draws them.

    Several processes divide the work of the batches whose rows pass through `sharing.shares`.
    """

    def __call__(
        self, rows: np.ndarray, device: torch.device, shuffle: np.random.Generator | None = None
    ) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Epoch:
    """What the loop tells `on_epoch`. `last` is set when the run ends, early or not."""

    run: str
    number: int
    epochs: int
    train_loss: float
    val_loss: float
    last: bool


@torch.no_grad()
def infer(
    network: nn.Module, batches: Batches, rows: np.ndarray, precision: Precision = "float32"
) -> Tensor:
    """The network's outputs for `rows`, in their order, on the CPU."""
    network.eval()
    device = next(network.parameters()).device

    def outputs(rows: np.ndarray) -> Tensor:
        return torch.cat([network(*batch.inputs).float().cpu() for batch in batches(rows, device)])

    with autocast(precision, device):
        return in_shares(outputs, rows)


class _Run:
    """Everything that changes while a network trains."""

    def __init__(self, network: nn.Module, schedule: Schedule, precision: Precision) -> None:
        self.network, self.schedule, self.precision = network, schedule, precision
        self.device = next(network.parameters()).device
        self.shared = SharedNetwork(network) if team().size > 1 else None
        self.optimiser = schedule.optimiser(network)
        # float16 would round small gradients to zero; bfloat16 has the range of float32.
        self.scaler = torch.amp.GradScaler(
            self.device.type, init_scale=_FIRST_LOSS_SCALE, enabled=precision == "float16"
        )
        self.history: list[Epoch] = []
        self.best: dict[str, Tensor] = {}

    def train_epoch(
        self, batches: Batches, loss: Loss, train: np.ndarray, epoch: int, shuffle: Shuffle
    ) -> float:
        self.network.train()
        total, seen = torch.zeros((), device=self.device), 0
        for inputs, rows in batches(train, self.device, shuffle):
            self.optimiser.zero_grad()
            with autocast(self.precision, self.device):
                if self.shared is None:
                    outputs = self.network(*inputs).float()
                else:
                    outputs, rows = self.shared(inputs, rows, shuffle)
            batch_loss = loss(outputs, rows)
            done = (epoch - 1 + (seen + len(rows) / 2) / len(train)) / self.schedule.epochs
            for group in self.optimiser.param_groups:
                group["lr"] = self.schedule.rate(done)
            self.scaler.scale(batch_loss).backward()
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM, foreach=True)
            self.scaler.step(self.optimiser)
            self.scaler.update()
            total += batch_loss.detach() * len(rows)
            seen += len(rows)
        return float(total) / seen

    def state(self) -> RunState:
        """A finished run needs only its best weights."""
        tensors = under("best", self.best)
        if not self.history[-1].last:
            tensors |= under("network", _copy(self.network.state_dict()))
            for number, moments in self.optimiser.state_dict()["state"].items():
                tensors |= under(f"adam/{number}", _copy(moments))
        history = [astuple(epoch) for epoch in self.history]
        return RunState(tensors, {"history": history, "scaler": self.scaler.state_dict()})

    def restore(self, state: RunState) -> None:
        self.history = [Epoch(*epoch) for epoch in state.record["history"]]
        self.best = within(state.tensors, "best")
        if self.history[-1].last:
            return
        self.network.load_state_dict(within(state.tensors, "network"))
        self.scaler.load_state_dict(state.record["scaler"])
        adam = self.optimiser.state_dict()
        for number in (n for group in adam["param_groups"] for n in group["params"]):
            if moments := within(state.tensors, f"adam/{number}"):
                adam["state"][number] = _copy(moments)
        self.optimiser.load_state_dict(adam)


def _copy(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def fit(
    network: nn.Module,
    batches: Batches,
    loss: Loss,
    *,
    train: np.ndarray,
    val: np.ndarray,
    schedule: Schedule,
    seed: int,
    run: str,
    precision: Precision = "float32",
    checkpoint: Checkpoint | None = None,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> list[Epoch]:
    """Minimise `loss(outputs, rows)` over `train`, and keep the weights that did best on `val`.

    Training carries on from what `checkpoint` holds under the name `run`, and saves there. Of
    several processes, the first alone has a checkpoint, and all return with the same weights.
    """
    current = _Run(network, schedule, precision)
    if state := first_state(checkpoint.runs.get(run) if checkpoint else None):
        current.restore(state)
    history, most = current.history, schedule.most_rows
    if most is not None and len(val) > (few := max(most // 4, 1)):
        val = np.sort(np.random.default_rng(seed).choice(val, few, replace=False))
    while not (history and history[-1].last):
        epoch = len(history) + 1
        # Order and dropout depend on the seed and the epoch alone, not on what ran before.
        shuffle = Shuffle([seed, epoch])
        torch.manual_seed(int(shuffle.integers(2**63)))
        drawn = shuffle.choice(train, most, replace=False) if most and len(train) > most else train
        with lockstep("epoch"):
            train_loss = current.train_epoch(batches, loss, drawn, epoch, shuffle)
        val_loss = float(loss(infer(network, batches, val, precision), val))
        # Machines may round differently, and must not disagree on when to stop.
        train_loss, val_loss = exchange((train_loss, val_loss), "losses")[0]
        if not math.isfinite(train_loss + val_loss):
            advice = "Look for extreme values in the targets"
            advice += ", or use --precision bfloat16" if precision == "float16" else ""
            raise InputError(f"The loss is not finite in epoch {epoch}. {advice}.")

        best = min(reversed(history), key=lambda past: past.val_loss, default=None)
        waited = 0 if best is None or val_loss <= best.val_loss else epoch - best.number
        if not waited:
            current.best = _copy(network.state_dict())
        last = epoch == schedule.epochs or waited == schedule.patience
        history.append(Epoch(run, epoch, schedule.epochs, train_loss, val_loss, last))
        if checkpoint is not None and (last or checkpoint.due()):
            checkpoint.runs[run] = current.state()
            checkpoint.save()
        if on_epoch is not None:
            with apart():
                on_epoch(history[-1])
    if state := first_state(current.state() if team().first else None):
        network.load_state_dict(within(state.tensors, "best"))
    return history
