"""One batch, computed in shares by several processes, with the gradient that one would find.

Every process draws the same batches and builds the inputs of its own share of each. The outputs
are then joined, so the loss sees the whole batch and need not know how it was divided.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from edgewise.training.batch_norm import joint_statistics
from edgewise.training.processes import exchange, lockstep, team

# With all the gradients in one bucket, their exchange follows those of the batch norms in every
# process, whichever parameters its share left unused.
_BUCKET_MEGABYTES = 2**16


class Shuffle(np.random.Generator):
    """An epoch's random numbers, with the batches whose shares are yet to be trained on."""

    def __init__(self, seed: Sequence[int]) -> None:
        super().__init__(np.random.PCG64(seed))
        self.team = team()
        self.waiting: deque[np.ndarray] = deque()


def shares(
    batches: Iterable[np.ndarray], shuffle: np.random.Generator | None
) -> Iterator[np.ndarray]:
    """This process's rows of each training batch: all of them, if there are too few to go round."""
    if not isinstance(shuffle, Shuffle) or shuffle.team.size == 1:
        yield from batches
        return
    rank, size = shuffle.team.rank, shuffle.team.size
    for rows in batches:
        shuffle.waiting.append(rows)
        yield rows if len(rows) < size else np.array_split(rows, size)[rank]


class _Replica(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # Told to allow for unused parameters, every process prints a warning if it finds none.
        self.unused = nn.Parameter(next(network.parameters()).new_zeros(1))

    def forward(self, *inputs: Any) -> Tensor:
        return self.network(*inputs)


class SharedNetwork:
    """A network in training, of which each process holds a copy."""

    def __init__(self, network: nn.Module) -> None:
        self.norms = [part for part in network.modules() if isinstance(part, nn.BatchNorm1d)]
        with lockstep("network") as self.team:
            self.replica = DistributedDataParallel(
                _Replica(network),
                process_group=self.team.group,
                find_unused_parameters=True,
                bucket_cap_mb=_BUCKET_MEGABYTES,
            )
        self.replica.broadcast_buffers = False  # joint statistics keep them equal
        self.seeded_for: Shuffle | None = None

    def __call__(
        self, inputs: tuple[Any, ...], own: np.ndarray, shuffle: Shuffle
    ) -> tuple[Tensor, np.ndarray]:
        """The outputs and rows of the whole batch, from the inputs of the rows `own`."""
        rows = shuffle.waiting.popleft() if shuffle.waiting else own
        if len(rows) == len(own):
            return self.replica(*inputs).float(), own
        if self.seeded_for is not shuffle:  # different rows need different dropout
            self.seeded_for = shuffle
            torch.manual_seed(torch.initial_seed() + self.team.rank)
        with joint_statistics(self.norms, self.team):
            outputs = self.replica(*inputs).float()
        # The shares' gradients must add up, and DistributedDataParallel takes their mean.
        outputs.register_hook(lambda gradient: gradient * self.team.size)
        order = rows.argsort()
        places = order[np.searchsorted(rows, own, sorter=order)]
        index = (torch.from_numpy(places).to(outputs.device),)
        joined = outputs.new_zeros(len(rows), *outputs.shape[1:]).index_put_(
            index, outputs.detach()
        )
        return self.team.add_up(joined).index_put(index, outputs), rows


def in_shares(compute: Callable[[np.ndarray], Tensor], rows: np.ndarray) -> Tensor:
    """`compute(rows)`, a float32 tensor on the CPU, with each row computed by one process."""
    ours = team()
    if ours.size == 1:
        return compute(rows)
    places = np.array_split(np.arange(len(rows)), ours.size)[ours.rank]
    own = compute(rows[places]) if len(places) else torch.empty(0)
    joined = torch.zeros(len(rows), *exchange(own.shape[1:], "outputs")[0])
    if len(places):
        joined[places] = own
    with lockstep("outputs"):
        return ours.add_up(joined)
