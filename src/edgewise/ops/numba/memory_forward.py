"""`memory_step.unroll` as one kernel."""

from typing import Any

from edgewise.ops.numba.formulas import add_product, write, write_sum
from edgewise.ops.numba.lanes import Lanes, fma, sigmoid, tanh, where
from edgewise.ops.numba.launch import Kernel, Span, inlined
from edgewise.ops.numba.layer_norm import standardise, write_affine
from edgewise.ops.numba.memory_tiles import (
    ATTENTION_NORM,
    MLP_NORM,
    QKV,
    QKV_NORM,
    Gates,
    ItemTile,
    Job,
    Layers,
    Shapes,
    Slot,
    Tape,
    Work,
    bias,
    count_targets,
    gain,
    head_of,
    hidden,
    inputs_of,
    item_of,
    matrix,
    row_of,
    sources_of,
    tape_row,
    tile_at,
    weigh_sources,
)
from edgewise.ops.numba.products import multiply
from edgewise.ops.numba.rows import present, row_update, scratch
from edgewise.ops.numba.views import element, from_row, view, width_of


@row_update
def rectify(row: Lanes, bias: Lanes) -> Lanes:
    return where(row + bias < 0.0, 0.0, row + bias)


@row_update
def add_both(row: Lanes, first: Lanes, second: Lanes) -> Lanes:
    return row + first + second


@row_update
def write_tanh(row: Lanes, x: Lanes) -> Lanes:
    return tanh(x)


@row_update
def open_gate(row: Lanes, constant: Lanes) -> Lanes:
    return sigmoid(row + constant)


@row_update
def blend(row: Lanes, input_gate: Lanes, new: Lanes, forget_gate: Lanes, old: Lanes) -> Lanes:
    return fma(input_gate, new, forget_gate * old)


@inlined
def normalise(job: Job, layers: Any, layer: int, out: Any, x: Any, scales: Any, row: int) -> None:
    standard = standardise(x[row], scales[row], job.epsilon)
    write_affine(out[row], standard, gain(x, layers, layer), bias(x, layers, layer))


@inlined
def run_block(
    job: Job, like: Shapes, layers: Any, tile: ItemTile, tape: Tape, work: Work, block: int
) -> None:
    """From `tape.rows` to `tape.result`."""
    own, mlp, targets = 4 * block, 4 * job.blocks, count_targets(job, tile, block)
    width, size, projected = width_of(tape.rows[0]), width_of(like.value[0]), tape.projected
    columns = width + 2 * job.heads * width_of(like.key[0])
    multiply(projected, tape.rows, matrix(like, layers, own + QKV), tile.rows, width, columns)
    for row in range(tile.rows):
        write_sum(projected[row], projected[row], bias(projected, layers, own + QKV))
        normalise(job, layers, own + QKV_NORM, work.projected, projected, tape.projected_scale, row)

    y, summed = hidden(job, tape, 0), scratch(like.value)
    for target in range(targets):
        sources = sources_of(job, tile, item_of(job, tile, target))
        weigh_sources(job, like, work, target, sources)
        for head in range(job.heads):
            value = head_of(like, work.projected, head)[2]
            write(summed, view(value, tape.rows, target, head * size)[0])
            for place in range(sources.size):
                weight = element(work.weights, place, head)
                add_product(summed, weight, value[row_of(sources, place)])
            write(view(value, tape.mixed, target, head * size)[0], summed)
    for row in range(targets):
        normalise(job, layers, own + ATTENTION_NORM, y, tape.mixed, tape.mixed_scale, row)

    for layer in range(job.mlp_layers):
        before, after = hidden(job, tape, layer), hidden(job, tape, layer + 1)
        multiply(after, before, matrix(like, layers, mlp + layer), targets, width, width)
        for row in range(targets):
            if layer < job.mlp_layers - 1:
                rectify(after[row], bias(y, layers, mlp + layer))
            else:
                add_both(after[row], bias(y, layers, mlp + layer), y[row])
                normalise(job, layers, own + MLP_NORM, tape.result, after, tape.refined_scale, row)


@Kernel
def forward(
    span: Span,
    tiles: int,
    job: Job,
    like: Shapes,
    layers: Layers,
    tapes: Tape,
    keep: bool,
    rooms: Work,
    memory: Slot,
    inputs: Slot,
    gate_input: Gates,
    out: Slot,
) -> None:
    """A worker owns tiles, and writes their outputs. Unless it must `keep` the tape of every step,
    it writes each over the last."""
    room = span.number * job.tile_rows
    work, width = from_row(rooms, room), width_of(out[0])
    gate_layer = 4 * job.blocks + job.mlp_layers
    for turn in range(span.start * job.steps, span.stop * job.steps):
        tile, now = tile_at(job, turn // job.steps), turn % job.steps
        first = last = from_row(tapes, tape_row(job, tile, now) if keep else room * job.blocks)
        for item in range(tile.items):
            at = (tile.first + item) * job.steps + now
            for slot in range(job.slots):
                row = item * job.slots + slot
                if present(job.reset) and job.reset[at]:
                    write(first.rows[row], 0.0)
                    if slot < width:
                        write(view(like.number, first.rows, row, slot)[0], 1.0)
                elif now == 0:
                    write(first.rows[row], memory[tile.first * job.slots + row])
                else:
                    write(first.rows[row], out[(at - 1) * job.slots + slot])
            row, given, count = inputs_of(job, tile, item, now)
            for place in range(count):
                write(first.rows[row + place], inputs[given + place])

        for block in range(job.blocks):
            if block:
                before, last = last, from_row(last, tile.rows)
                updated = count_targets(job, tile, block - 1)
                for row in range(tile.rows):
                    write(last.rows[row], before.result[row] if row < updated else before.rows[row])
            run_block(job, like, layers, tile, last, work, block)

        if job.gated:
            for row in range(tile.slots):
                write_tanh(first.squashed[row], first.rows[row])
            weight = matrix(like, layers, gate_layer)
            multiply(first.gates, first.squashed, weight, tile.slots, width, 2 * width)
        input_gate, forget_gate = view(out, first.gates, 0, 0), view(out, first.gates, 0, width)
        for row in range(tile.slots):
            at = (tile.first + row // job.slots) * job.steps + now
            new, result = out[at * job.slots + row % job.slots], last.result[row]
            if job.gated:
                add_both(first.gates[row], bias(first.gates, layers, gate_layer), gate_input[at])
                open_gate(input_gate[row], job.input_bias)
                open_gate(forget_gate[row], job.forget_bias)
                write_tanh(result, result)
                blend(new, input_gate[row], result, forget_gate[row], first.rows[row])
            else:
                write(new, result)
