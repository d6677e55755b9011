"""What the relational memory's two kernels share: their tables, and attention within a tile.

A tile is a few sequences, which one worker takes through all their steps. Its rows are the slots
of all its sequences, followed by their input rows. Sequences may differ in their number of those.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch
from numba import types

from edgewise.ops.numba.arguments import ArrayOf, TableOf
from edgewise.ops.numba.formulas import (
    dot,
    filled,
    inverse_or_zero,
    larger,
    lowest,
    read,
    shifted_exp,
    write,
    write_product,
)
from edgewise.ops.numba.launch import inlined
from edgewise.ops.numba.products import Panels
from edgewise.ops.numba.rows import present
from edgewise.ops.numba.views import table_at, view, width_of


class Layout(NamedTuple):
    """What a kernel is compiled for. The norm of Q, K and V has `groups` parts."""

    dtype: torch.dtype
    num_heads: int
    key_size: int
    head_size: int
    width: int
    gates_width: int
    groups: int
    group_width: int
    panel: int
    heads: int = 1


Slot = Annotated[Any, TableOf("width")]
Gates = Annotated[Any, TableOf("gates_width")]
Projected = Annotated[Any, TableOf("group_width", heads="groups")]
PerHead = Annotated[Any, TableOf(1, heads="num_heads")]
Number = Annotated[Any, TableOf(1)]
Layers = Annotated[Any, ArrayOf(types.int64)]
"""For each layer: the address of its weight, the strides of rows and panels, the bias's address."""

QKV, QKV_NORM, ATTENTION_NORM, MLP_NORM = range(4)


class Job(NamedTuple):
    batch: int
    steps: int
    slots: int
    input_rows: int
    """In each step of each sequence, unless there are `starts`."""
    blocks: int
    mlp_layers: int
    heads: int
    only_slots: bool
    """Whether the input rows stay as they are from block to block."""
    gated: bool
    tile_items: int
    tile_rows: int
    """The most in any tile."""
    padded_width: int
    epsilon: float
    input_bias: float
    forget_bias: float
    reset: Annotated[Any, ArrayOf(types.uint8)]
    starts: Annotated[Any, ArrayOf(types.int64)]


class Shapes(NamedTuple):
    """Absent tables, which lend their shapes to views."""

    key: Annotated[Any, TableOf("key_size")] = None
    value: Annotated[Any, TableOf("head_size")] = None
    number: Number = None
    panel: Annotated[Any, TableOf("panel")] = None


class Tape(NamedTuple):
    """What one block of one step leaves for backward. Norms leave their standardised rows."""

    rows: Slot
    projected: Projected
    projected_scale: Annotated[Any, TableOf(1, heads="groups")]
    mixed: Slot
    mixed_scale: Number
    refined_scale: Number
    result: Slot
    """After the last block of a gated step, its tanh."""
    squashed: Slot
    """tanh(M). Only the first block has this and the gates."""
    gates: Gates
    hidden: Slot
    """Y, then each MLP layer's result, side by side. The last becomes the standardised Z."""


class Work(NamedTuple):
    """A worker's own room, with a row for each of a tile's."""

    projected: Projected
    weights: PerHead


class ItemTile(NamedTuple):
    first: int
    """The number of its first sequence."""
    items: int
    slots: int
    rows: int


class Sources(NamedTuple):
    """The rows of a tile that one sequence's targets read: its slots, then its input rows."""

    size: int
    slots: int
    first_slot: int
    first_input: int


@inlined
def inputs_before(job: Job, sequence: int) -> int:
    """The input rows that earlier sequences have in one step."""
    return job.starts[sequence] if present(job.starts) else sequence * job.input_rows


@inlined
def tile_at(job: Job, number: int) -> ItemTile:
    first = number * job.tile_items
    items = min(job.tile_items, job.batch - first)
    inputs = inputs_before(job, first + items) - inputs_before(job, first)
    return ItemTile(first, items, items * job.slots, items * job.slots + inputs)


@inlined
def tape_row(job: Job, tile: ItemTile, now: int) -> int:
    """Where a step's first block starts. Each further block starts `tile.rows` later."""
    earlier = tile.first * job.slots + inputs_before(job, tile.first)
    return (earlier * job.steps + now * tile.rows) * job.blocks


@inlined
def count_targets(job: Job, tile: ItemTile, block: int) -> int:
    return tile.slots if job.only_slots or block == job.blocks - 1 else tile.rows


@inlined
def item_of(job: Job, tile: ItemTile, target: int) -> int:
    return target // job.slots if target < tile.slots else (target - tile.slots) // job.input_rows


@inlined
def sources_of(job: Job, tile: ItemTile, item: int) -> Sources:
    start, stop = inputs_before(job, tile.first + item), inputs_before(job, tile.first + item + 1)
    first_input = tile.slots + start - inputs_before(job, tile.first)
    return Sources(job.slots + stop - start, job.slots, item * job.slots, first_input)


@inlined
def row_of(sources: Sources, place: int) -> int:
    later = place - sources.slots
    return sources.first_slot + place if later < 0 else sources.first_input + later


@inlined
def inputs_of(job: Job, tile: ItemTile, item: int, now: int) -> tuple[int, int, int]:
    """An item's input rows in one step: the first in the tile, the first given, and how many."""
    sources = sources_of(job, tile, item)
    count = sources.size - job.slots
    given = inputs_before(job, tile.first + item) * job.steps + now * count
    return sources.first_input, given, count


@inlined
def hidden(job: Job, tape: Tape, layer: int) -> Any:
    return view(tape.hidden, tape.hidden, 0, layer * job.padded_width)


@inlined
def matrix(like: Shapes, layers: Any, layer: int) -> Panels:
    at = 4 * layer
    return Panels(table_at(like.panel, layers[at], layers[at + 1]), layers[at + 2])


@inlined
def gain(like: Any, layers: Any, layer: int) -> Any:
    """A norm's weight, as a row shaped like those of the table `like`."""
    return table_at(like, layers[4 * layer], 0)[0]


@inlined
def bias(like: Any, layers: Any, layer: int) -> Any:
    return table_at(like, layers[4 * layer + 3], 0)[0]


@inlined
def head_of(like: Shapes, projected: Any, head: int) -> Any:
    """One head's tables of queries, keys and values."""
    size = width_of(like.key[0])
    start = head * (2 * size + width_of(like.value[0]))
    return (
        view(like.key, projected, 0, start),
        view(like.key, projected, 0, start + size),
        view(like.value, projected, 0, start + 2 * size),
    )


@inlined
def score_scale(like: Shapes) -> float:
    return 1.0 / math.sqrt(width_of(like.key[0]))


@inlined
def weigh_sources(job: Job, like: Shapes, work: Work, target: int, sources: Sources) -> None:
    """Write the attention weights of `target` to `work.weights`, a row for each source."""
    weights = work.weights
    for head in range(job.heads):
        query, key, _ = head_of(like, work.projected, head)
        scores = view(like.number, weights, 0, head)
        for place in range(sources.size):
            source = row_of(sources, place)
            write(scores[place], dot(query[target], key[source]) * score_scale(like))
    shift = lowest(weights[0])
    for place in range(sources.size):
        shift = larger(read(weights[place]), shift)
    total = filled(shift, 0.0)
    for place in range(sources.size):
        total = total + read(write(weights[place], shifted_exp(weights[place], shift)))
    for place in range(sources.size):
        write_product(weights[place], weights[place], inverse_or_zero(total))
