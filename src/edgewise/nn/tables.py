"""A row for each of some nodes, kept in memory or, when large, in a temporary file."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from edgewise.ops.pages import fresh

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Table:
    values: Tensor
    places: np.ndarray | None
    """The row of each node that has one. None if row i is node i."""

    def index(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(nodes if self.places is None else self.places[nodes])

    def rows(self, nodes: np.ndarray) -> Tensor:
        return self.values.index_select(0, self.index(nodes))


def places_of(nodes: np.ndarray, num_nodes: int) -> np.ndarray | None:
    """`Table.places` for rows in the order of `nodes`, which ascend."""
    if len(nodes) == num_nodes:
        return None
    places = np.zeros(num_nodes, np.int32)  # pages that are never written take no memory
    places[nodes] = np.arange(len(nodes), dtype=np.int32)
    return places


def join(parts: Iterable[Tensor], rows: int, memory: int, folder: Folder) -> Tensor:
    """The parts, `rows` in all, on the CPU. Over `memory` bytes, a nameless file holds them."""
    parts = iter(parts)
    first = next(parts)
    shape, dtype, parts = (rows, *first.shape[1:]), first.dtype, chain([first], parts)
    if math.prod(shape) * first.element_size() <= memory:
        joined, start = fresh(dtype, *shape), 0
        for part in parts:
            joined[start : start + len(part)] = part
            start += len(part)
        return joined
    with tempfile.TemporaryFile(dir=folder) as file:
        # Writing reports a full disk as an error, where storing into a map would crash.
        for part in parts:
            file.write(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype).view(shape)
