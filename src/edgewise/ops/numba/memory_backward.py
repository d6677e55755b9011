"""The gradients of `memory_step.unroll` as one kernel. It recomputes the attention weights."""

from typing import Any, NamedTuple

from edgewise.ops.numba.formulas import (
    add_product,
    dot,
    filled,
    read,
    write,
    write_product,
    write_sum,
)
from edgewise.ops.numba.lanes import Lanes, fma, where
from edgewise.ops.numba.launch import Kernel, Span, inlined
from edgewise.ops.numba.layer_norm import norm_backward, write_affine
from edgewise.ops.numba.memory_tiles import (
    ATTENTION_NORM,
    MLP_NORM,
    QKV,
    QKV_NORM,
    Gates,
    ItemTile,
    Job,
    Layers,
    PerHead,
    Projected,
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
    score_scale,
    sources_of,
    tape_row,
    tile_at,
    weigh_sources,
)
from edgewise.ops.numba.products import add_outer_products, multiply
from edgewise.ops.numba.rows import present, row_update, scratch
from edgewise.ops.numba.views import element, from_row, view, width_of


class Gradients(NamedTuple):
    """A worker's room for the gradients of one block of one step."""

    rows: Slot
    projected: Projected
    scores: PerHead
    gates: Gates
    above: Slot
    """That of an MLP layer's result."""
    below: Slot
    """That of any linear layer's input."""


class Parameters(NamedTuple):
    """The layers with their matrices transposed, and the sums of their gradients, span by span."""

    layers: Layers
    sums: Layers
    num_layers: int


@row_update
def add_through_tanh(row: Lanes, grad: Lanes, factor: Lanes, result: Lanes) -> Lanes:
    return fma(grad * factor, 1.0 - result * result, row)


@row_update
def write_through_gate(row: Lanes, grad: Lanes, gated: Lanes, gate: Lanes) -> Lanes:
    return grad * gated * gate * (1.0 - gate)


@row_update
def write_through_relu(row: Lanes, grad: Lanes, result: Lanes) -> Lanes:
    return where(result.equals(0.0), 0.0, grad)


@inlined
def through_linear(
    like: Shapes, own: Any, layer: int, x: Any, grad: Any, below: Any, rows: int, columns: int
) -> None:
    """Given the gradient of x W + b, write that of x to `below`, and add up those of W and b."""
    layers, sums, first = own
    width, grad_bias = width_of(x[0]), bias(grad, sums, first + layer)
    for row in range(rows):
        write_sum(grad_bias, grad_bias, grad[row])
    add_outer_products(matrix(like, sums, first + layer).first, x, grad, width, rows, columns)
    multiply(below, grad, matrix(like, layers, layer), rows, columns, width)


@inlined
def through_norm(own: Any, layer: int, grad: Any, standard: Any, scales: Any, rows: int) -> None:
    layers, sums, first = own
    weight = gain(grad, layers, layer)
    grad_weight, grad_bias = gain(grad, sums, first + layer), bias(grad, sums, first + layer)
    for row in range(rows):
        norm_backward(grad[row], standard[row], scales[row], weight, grad_weight, grad_bias)


@inlined
def through_attention(
    job: Job, like: Shapes, tile: ItemTile, work: Work, grads: Gradients, target: int
) -> None:
    """Add one target's part to `grads.projected`. With p a weight, ∂s = p · (∂p − Σ p · ∂p)."""
    sources = sources_of(job, tile, item_of(job, tile, target))
    weigh_sources(job, like, work, target, sources)
    for head in range(job.heads):
        value = head_of(like, work.projected, head)[2]
        grad_value = head_of(like, grads.projected, head)[2]
        grad = view(value, grads.rows, target, head * width_of(value[0]))[0]
        for place in range(sources.size):
            source = row_of(sources, place)
            write(view(like.number, grads.scores, place, head)[0], dot(grad, value[source]))
            add_product(grad_value[source], element(work.weights, place, head), grad)
    delta = filled(work.weights[0], 0.0)
    for place in range(sources.size):
        delta = delta + read(work.weights[place]) * read(grads.scores[place])
    for place in range(sources.size):
        excess = (read(grads.scores[place]) - delta) * score_scale(like)
        write_product(grads.scores[place], work.weights[place], excess)
    summed = scratch(like.key)
    for head in range(job.heads):
        query, key, _ = head_of(like, work.projected, head)
        grad_query, grad_key, _ = head_of(like, grads.projected, head)
        write(summed, 0.0)
        for place in range(sources.size):
            source, grad_score = row_of(sources, place), element(grads.scores, place, head)
            add_product(summed, grad_score, key[source])
            add_product(grad_key[source], grad_score, query[target])
        write(grad_query[target], summed)


@inlined
def through_block(
    job: Job, like: Shapes, own: Any, tile: ItemTile, tape: Tape, work: Work, grads: Any, block: int
) -> None:
    """Turn `grads.rows` from the gradient of the block's result into that of its rows."""
    at, mlp, targets = 4 * block, 4 * job.blocks, count_targets(job, tile, block)
    width, refined = width_of(tape.rows[0]), hidden(job, tape, job.mlp_layers)
    through_norm(own, at + MLP_NORM, grads.rows, refined, tape.refined_scale, targets)
    for layer in range(job.mlp_layers - 1, -1, -1):
        x, above = (
            hidden(job, tape, layer),
            grads.rows if layer == job.mlp_layers - 1 else grads.above,
        )
        through_linear(like, own, mlp + layer, x, above, grads.below, targets, width)
        for row in range(targets):
            if layer:
                write_through_relu(grads.above[row], grads.below[row], x[row])
            else:
                write_sum(grads.rows[row], grads.rows[row], grads.below[row])
    through_norm(own, at + ATTENTION_NORM, grads.rows, tape.mixed, tape.mixed_scale, targets)

    grad, norm = grads.projected, at + QKV_NORM
    weight, shift = gain(grad, own[0], norm), bias(grad, own[0], norm)
    for row in range(tile.rows):
        write_affine(work.projected[row], tape.projected[row], weight, shift)
        write(grad[row], 0.0)
    for target in range(targets):
        through_attention(job, like, tile, work, grads, target)
    through_norm(own, norm, grad, tape.projected, tape.projected_scale, tile.rows)
    columns = width + 2 * job.heads * width_of(like.key[0])
    through_linear(like, own, at + QKV, tape.rows, grad, grads.below, tile.rows, columns)
    for row in range(tile.rows):
        write_sum(grads.rows[row], grads.rows[row], grads.below[row])


@inlined
def through_gates(
    job: Job, like: Shapes, own: Any, tile: ItemTile, tape: Tape, new: Any, grads: Any, carried: Any
) -> None:
    """Split `carried` between the candidate's gradient, in `grads.rows`, and the old memory's."""
    width, layer = width_of(new[0]), 4 * job.blocks + job.mlp_layers
    input_gate, forget_gate = view(new, tape.gates, 0, 0), view(new, tape.gates, 0, width)
    grad_input, grad_forget = view(new, grads.gates, 0, 0), view(new, grads.gates, 0, width)
    for row in range(tile.slots):
        grad = carried[row]
        add_through_tanh(grads.rows[row], grad, input_gate[row], new[row])
        write_through_gate(grad_input[row], grad, new[row], input_gate[row])
        write_through_gate(grad_forget[row], grad, tape.rows[row], forget_gate[row])
        write_product(grad, grad, forget_gate[row])
    through_linear(like, own, layer, tape.squashed, grads.gates, grads.below, tile.slots, 2 * width)
    for row in range(tile.slots):
        add_through_tanh(carried[row], grads.below[row], 1.0, tape.squashed[row])


@Kernel
def backward(
    span: Span,
    tiles: int,
    job: Job,
    like: Shapes,
    parameters: Parameters,
    tapes: Tape,
    rooms: Work,
    gradient_rooms: Gradients,
    grad_out: Slot,
    grad_memory: Slot,
    grad_inputs: Slot,
    grad_gate_input: Gates,
) -> None:
    """A worker owns tiles, which it walks back in time, and its own sums for the parameters.

    `grad_memory` starts as zeros, and carries the gradient from each step to the one before.
    """
    room = span.number * job.tile_rows
    work, grads = from_row(rooms, room), from_row(gradient_rooms, room)
    own = parameters.layers, parameters.sums, span.number * parameters.num_layers
    for turn in range(span.start * job.steps, span.stop * job.steps):
        tile, now = tile_at(job, turn // job.steps), job.steps - 1 - turn % job.steps
        tape = from_row(tapes, tape_row(job, tile, now))
        carried = view(grad_memory, grad_memory, tile.first * job.slots, 0)
        for row in range(tile.rows):
            write(grads.rows[row], 0.0)
        for row in range(tile.slots):
            at = (tile.first + row // job.slots) * job.steps + now
            write_sum(carried[row], carried[row], grad_out[at * job.slots + row % job.slots])
            if not job.gated:
                write(grads.rows[row], carried[row])
                write(carried[row], 0.0)
        if job.gated:
            new = from_row(tape, (job.blocks - 1) * tile.rows).result
            through_gates(job, like, own, tile, tape, new, grads, carried)

        for block in range(job.blocks - 1, -1, -1):
            through_block(
                job, like, own, tile, from_row(tape, block * tile.rows), work, grads, block
            )

        for item in range(tile.items):
            at = (tile.first + item) * job.steps + now
            if job.gated:
                write(grad_gate_input[at], 0.0)
            for row in range(item * job.slots, (item + 1) * job.slots):
                write_sum(carried[row], carried[row], grads.rows[row])
                if present(job.reset) and job.reset[at]:
                    write(carried[row], 0.0)
                if job.gated:
                    write_sum(grad_gate_input[at], grad_gate_input[at], grads.gates[row])
            row, given, count = inputs_of(job, tile, item, now)
            for place in range(count):
                write(grad_inputs[given + place], grads.rows[row + place])
