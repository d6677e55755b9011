"""The processes that train one model, and how they agree, on results and on failures.

They meet at each `exchange`. A process that fails goes to the next meeting with its error in place
of a value, so that all of them stop. Tensors move only inside `lockstep`, which opens with a
meeting. For a lone process all of this does nothing.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from edgewise.data.errors import InputError
from edgewise.data.parallel import local_processes
from edgewise.training import launch

# Gloo's all_reduce takes several round trips. For up to this much, sending all to all took a third
# of the time between two processes on loopback.
_MOST_BYTES_IN_ONE_ROUND = 2**18


@dataclass
class Team:
    """This process's place among the others. The first, of rank 0, writes and prints."""

    rank: int = 0
    size: int = 1
    group: Any = None
    restarted: bool = False
    """Whether torchrun has started the job again after a failure."""
    failure_known: bool = False
    """Whether every process has heard of a failure."""
    moving_tensors: bool = False

    @property
    def first(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over the processes."""
        if not tensor.is_cpu or tensor.nbytes * self.size > _MOST_BYTES_IN_ONE_ROUND:
            dist.all_reduce(tensor, group=self.group)
            return tensor
        sent = torch.stack([tensor] * self.size)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        return tensor.copy_(received.sum(0))


_team: ContextVar[Team | None] = ContextVar("team", default=None)


def team() -> Team:
    return _team.get() or Team(restarted=launch.is_restart())


def on_this_machine() -> int:
    """How many of the processes share this machine's cores and memory."""
    return local_processes() if team().size > 1 else 1


@contextmanager
def together() -> Iterator[Team]:
    """Work with the other processes, if there are any. Every one of them must enter."""
    if _team.get() is not None or not launch.is_one_of_several():
        yield team()
        return
    try:
        with launch.process_group() as group:
            ours = Team(dist.get_rank(), dist.get_world_size(), group)
            with _member_of(ours), _logging(ours.first), _telling_of_failure(ours):
                ours.restarted = any(exchange(launch.is_restart(), "start"))
                yield ours
                exchange(None, "end")
    except RuntimeError as error:
        if not _is_lost_connection(error):
            raise
        raise ConnectionError(
            "Lost touch with another process, whose own output may say why. "
            "To carry on, repeat the command with --resume."
        ) from error


@contextmanager
def apart() -> Iterator[None]:
    """Work as a lone process would, on something that the others may not be doing."""
    with _member_of(Team()):
        yield


def exchange(value: Any, topic: str = "") -> list[Any]:
    """Each process's `value`, which JSON must hold, by rank. Raises if any of them has failed."""
    ours = team()
    if ours.size == 1:
        return [value]
    notes = _meet(ours, {"topic": topic, "value": value})
    for rank, note in enumerate(notes):
        if "error" in note:
            ours.failure_known = True
            kind = InputError if note["mistake"] else ConnectionAbortedError
            raise kind(f"Process {rank} stopped: {note['error']}")
    if any(note["topic"] != topic for note in notes):
        raise InputError("The processes were given different commands. Give each the same flags.")
    return [note["value"] for note in notes]


def require_same(job: dict[str, Any]) -> None:
    """Refuse to go on unless every process has the same value for each of these names."""
    first, *others = exchange(job, "job")
    for rank, other in enumerate(others, 1):
        if changed := [name for name in first if other.get(name) != first[name]]:
            raise InputError(
                f"Process {rank} differs from process 0 in {' and '.join(changed)}. "
                "Give every process the same files and flags: each takes its own share."
            )


@contextmanager
def lockstep(topic: str) -> Iterator[Team]:
    """Inside it, every process must make the same collective calls in the same order."""
    exchange(None, topic)
    ours = team()
    ours.moving_tensors = True
    yield ours
    ours.moving_tensors = False  # and not after an error, when the others cannot come to a meeting


def from_first(content: bytes) -> bytes:
    """The first process's `content`."""
    length = exchange(len(content), "bytes")[0]
    if team().size == 1 or not length:
        return content[:length]
    with lockstep("bytes") as ours:
        buffer = _padded(content[:length], length)
        dist.broadcast(buffer, 0, group=ours.group)
    return buffer.numpy().tobytes()


def _meet(ours: Team, note: dict[str, Any]) -> list[dict[str, Any]]:
    # all_gather_object would unpickle whatever the network brings.
    content = json.dumps(note).encode()
    longest = torch.tensor(len(content))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group=ours.group)
    own = _padded(content, int(longest))
    notes = [torch.empty_like(own) for _ in range(ours.size)]
    dist.all_gather(notes, own, group=ours.group)
    return [json.loads(note.numpy().tobytes()) for note in notes]


def _padded(content: bytes, length: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(content.ljust(length), np.uint8).copy())


def _is_lost_connection(error: Exception) -> bool:
    # Gloo raises plain RuntimeErrors, which name the source file of its transport.
    return isinstance(error, dist.DistStoreError | dist.DistNetworkError) or (
        "gloo/transport/tcp/pair" in str(error) or "gloo/transport/tcp/unbound" in str(error)
    )


@contextmanager
def _telling_of_failure(ours: Team) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (ours.failure_known or ours.moving_tensors or _is_lost_connection(error)):
            mistake = isinstance(error, InputError)
            text = str(error) if mistake else f"{type(error).__name__}: {error}"
            _meet(ours, {"error": text, "mistake": mistake})
            ours.failure_known = True
        raise


@contextmanager
def _member_of(ours: Team) -> Iterator[None]:
    token = _team.set(ours)
    try:
        yield
    finally:
        _team.reset(token)


@contextmanager
def _logging(wanted: bool) -> Iterator[None]:
    logger = logging.getLogger("edgewise")
    level = logger.level
    logger.setLevel(level if wanted else logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
