"""The relational memory on the CPU: checks and lays out the tensors, and runs the kernels.

`tensors` are the memory, the embedded inputs, the gate input, the resets, the starts and then the
parameters. With starts there is one step, whose inputs are `[rows, width]`, and item i has the rows
from starts[i] up to starts[i + 1].
"""

import math
import operator
from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgewise.ops.memory_step import EPSILON, Form, check_kernel_arguments, get_parameter_shapes
from edgewise.ops.numba import memory_backward, memory_forward
from edgewise.ops.numba.arguments import kinds_of
from edgewise.ops.numba.memory_backward import Gradients, Parameters
from edgewise.ops.numba.memory_tiles import Job, Layout, Shapes, Tape, Work
from edgewise.ops.numba.products import PANEL_BYTES, in_panels, padded, words
from edgewise.ops.pages import fresh

TILE_SLOTS = 16, 64
"""A tile has a slot for every four columns, within these bounds. Wide layers fall out of the cache
between tiles and need many rows to repay their loading; small tiles feed more threads. At width
256, tiles of 32 to 128 slots take the same time."""
REPACK_PASSES = 16
"""Copying weights into panels costs a few passes over them, and made 30 steps at width 768 three
times as fast."""
SPAN_SLOTS = 1024
"""In backward each span has its own sums, as large as the parameters, so it gets this much work."""
MAX_SPANS = 64
SPANS_PER_THREAD = 4
"""In forward the spans change no result, and a few are enough. Each has room of its own to fill."""

_SHAPES = Shapes()


class _Plan(NamedTuple):
    """What follows from the module's sizes alone."""

    layout: Layout
    parameter_shapes: list[tuple[int, ...]]
    padded_shapes: list[tuple[int, ...]]
    """Those of the sums for their gradients, which lie end to end."""
    sum_sizes: list[int]
    columns: dict[Any, list[int]]
    """The widths of the tables of `Tape`, `Work` and `Gradients`, which lie side by side."""


@cache
def _plan(form: Form, width: int, gated: bool, dtype: torch.dtype) -> _Plan:
    groups, projected = form.heads if form.patent else 1, 2 * form.heads * form.key_size + width
    sizes = form.key_size, width // form.heads, width, 2 * width, groups, projected // groups
    layout = Layout(dtype, form.heads, *sizes, PANEL_BYTES // dtype.itemsize)
    shapes = get_parameter_shapes(form, width, gated)
    roomy = [(x[0], padded(x[1], dtype)) if len(x) == 2 else x for x in shapes]
    columns = {
        kind: [
            padded(getattr(layout, x.heads) * getattr(layout, str(x.width), x.width), dtype)
            for x in kinds_of(kind)
        ]
        for kind in (Tape, Work, Gradients)
    }
    columns[Tape][-1] *= form.mlp_layers + 1
    for widths in columns.values():  # an odd stride spreads the rows over all sets of the cache
        widths.append(layout.panel * (1 - sum(widths) // layout.panel % 2))
    return _Plan(layout, shapes, roomy, list(map(math.prod, roomy)), columns)


def _prepare(tensors: Sequence[Any], form: Form) -> tuple[_Plan, Job, list[Any]]:
    tensors = [x if x is None else x.contiguous() for x in tensors]
    memory, inputs, gate_input, reset, starts, *parameters = tensors
    gated, dtype, (batch, slots, width) = gate_input is not None, memory.dtype, memory.shape
    steps, rows = inputs.shape[1:3] if starts is None else (1, 0)
    plan = _plan(form, width, gated, dtype)
    floats = [inputs, *parameters] + [gate_input] * gated
    given = (batch, steps, rows) if starts is None else (int(starts[batch]),)
    shapes = [(*given, width), *plan.parameter_shapes]
    check_kernel_arguments(floats, shapes + [(batch, steps, 2 * width)] * gated, dtype)
    tile_slots = min(max(width // 4, TILE_SLOTS[0]), TILE_SLOTS[1])
    tile_items = min(max(tile_slots // slots, 1), math.ceil(batch / 2))
    tile_rows = tile_items * (slots + rows)
    if starts is not None:
        cuts = [*starts.tolist()[::tile_items], len(inputs)]
        tile_rows += max(map(operator.sub, cuts[1:], cuts))
    options = form.blocks, form.mlp_layers, form.heads, form.patent or starts is not None, gated
    sizes = tile_items, tile_rows, padded(width, dtype)
    numbers = EPSILON, form.input_bias, form.forget_bias
    job = Job(batch, steps, slots, rows, *options, *sizes, *numbers, reset, starts)
    return plan, job, [memory, inputs, gate_input, *parameters]


def result_shapes(tensors: Sequence[Any], fields: Sequence[Any], keep: bool) -> Any:
    """Those of the outputs and of the tape."""
    memory, inputs, gate_input, _, starts = tensors[:5]
    (batch, slots, width), form = memory.shape, Form._make(fields)
    steps = inputs.shape[1] if starts is None else 1
    plan = _plan(form, int(width), gate_input is not None, memory.dtype)
    records = form.blocks * (batch * steps * slots + math.prod(inputs.shape[:-1])) if keep else 0
    return (batch, steps, slots, width), (records, sum(plan.columns[Tape]))


def forward(tensors: Sequence[Any], fields: Sequence[Any], keep: bool) -> tuple[Tensor, Tensor]:
    plan, job, (memory, inputs, gate_input, *parameters) = _prepare(tensors, Form._make(fields))
    out, tape = (fresh(memory.dtype, *shape) for shape in result_shapes(tensors, fields, keep))
    tiles, spans, room = _spread(job, inputs, SPANS_PER_THREAD * torch.get_num_threads())
    layers, _copy = _layers(parameters, False, tiles * job.steps >= REPACK_PASSES)
    tapes = _split(Tape, plan, tape) if keep else _room(Tape, plan, room * job.blocks)
    arguments = job, _SHAPES, layers, tapes, keep, _room(Work, plan, room)
    rows = map(_as_rows, (memory, inputs, gate_input, out))
    memory_forward.forward(plan.layout, spans, 1, tiles, *arguments, *rows)
    return out, tape


def backward(
    grad: Tensor,
    tape: Tensor,
    tensors: Sequence[Any],
    needed: Sequence[bool],
    fields: Sequence[Any],
) -> list[Tensor]:
    plan, job, (memory, inputs, gate_input, *parameters) = _prepare(tensors, Form._make(fields))
    assert tape.shape == result_shapes(tensors, fields, True)[1]
    most = min(max(job.batch * job.steps * job.slots // SPAN_SLOTS, 2), MAX_SPANS)
    tiles, spans, room = _spread(job, inputs, most)
    layers, _copy = _layers(parameters, True, True)
    sums = fresh(memory.dtype, spans, sum(plan.sum_sizes)).zero_()
    tape, grad = tape.contiguous(), grad.contiguous()
    grads: list[Any] = [
        torch.zeros_like(memory),
        torch.empty_like(inputs),
        None if gate_input is None else torch.empty_like(gate_input),
    ]
    own = Parameters(layers, _sum_layers(plan, sums), len(parameters) // 2)
    rooms = _split(Tape, plan, tape), _room(Work, plan, room), _room(Gradients, plan, room)
    rows = map(_as_rows, (grad, *grads))
    memory_backward.backward(plan.layout, spans, 1, tiles, job, _SHAPES, own, *rooms, *rows)
    grads += [None, None, *_totals(plan, sums)]
    return [x for x, need in zip(grads, needed, strict=True) if need]


def _spread(job: Job, inputs: Tensor, most_spans: int) -> tuple[int, int, int]:
    """The numbers of tiles, of spans that share them, and of rows of room that those need."""
    tiles = math.ceil(job.batch / job.tile_items)
    spans = min(tiles, most_spans)
    if job.starts is not None:  # each span has room for the largest tile, which may be a rare one
        spans = min(spans, 2 * (job.batch * job.slots + len(inputs)) // job.tile_rows + 1)
    return tiles, spans, spans * job.tile_rows


def _layers(parameters: list[Tensor], transposed: bool, repack: bool) -> tuple[Tensor, Any]:
    """The parameters as `Layers`, and any copy of them, which must outlive the kernel."""
    table: list[int] = []
    weights = parameters[::2]
    matrices = [x for x in weights if x.dim() == 2]
    places, copy = in_panels(matrices, transposed=transposed, repack=repack)
    for weight, bias in zip(weights, parameters[1::2], strict=True):
        table += places.pop(0) if weight.dim() == 2 else (weight.data_ptr(), 0, 0)
        table.append(bias.data_ptr())
    return words(table), copy


def _sum_layers(plan: _Plan, sums: Tensor) -> Tensor:
    """Each span's sums for the parameters' gradients, as `Layers`."""
    table: list[int] = []
    sizes = [count * sums.itemsize for count in plan.sum_sizes] * len(sums)
    addresses = accumulate(sizes, initial=sums.data_ptr())
    for shape in plan.padded_shapes[::2] * len(sums):
        table += next(addresses), shape[-1], 0, next(addresses)
    return words(table)


def _totals(plan: _Plan, sums: Tensor) -> list[Tensor]:
    total = reduce(Tensor.add_, sums.unbind())  # in order, whatever the thread count
    parts = list(torch.split_with_sizes_copy(total, plan.sum_sizes))  # type: ignore
    for at, (shape, room) in enumerate(zip(plan.parameter_shapes, plan.padded_shapes, strict=True)):
        if len(shape) == 2:
            part = parts[at].view(room)
            parts[at] = part if shape == room else part.narrow_copy(1, 0, shape[1])
    return parts


def _split(kind: Any, plan: _Plan, records: Tensor) -> Any:
    return kind._make(records.split_with_sizes(plan.columns[kind], dim=1)[:-1])


def _room(kind: Any, plan: _Plan, rows: int) -> Any:
    return _split(kind, plan, fresh(plan.layout.dtype, rows, sum(plan.columns[kind])))


def _as_rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.view(-1, x.shape[-1])
