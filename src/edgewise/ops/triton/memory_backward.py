"""The relational memory's backward kernel: the stages of `memory_forward`, in reverse order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops.triton.memory_tiles import (
    Rows,
    compute_scores,
    load_attention_residual,
    load_columns,
    load_field,
    load_heads,
    multiply_weight,
    normalize,
    repeat_row,
    select_groups,
    select_rows,
    store_columns,
    store_heads,
)


class Targets(NamedTuple):
    """What attention's backward pass needs of the attending rows, as `[rows, heads, columns]`."""

    query: Any
    log_sum_exp: Any
    attended: Any
    grad_attended: Any


@triton.jit(do_not_specialize=["reset", "step_count"])
def unroll_backward(
    grad_outputs: tl.tensor,
    reset: tl.tensor,
    parameters: tl.tensor,
    tape: tl.tensor,
    gradient_tape: tl.tensor,
    grad_initial_memory: tl.tensor,
    grad_inputs: tl.tensor,
    step_count: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A program owns one sequence, and holds its memory's gradient in registers through all steps.

    It reads the sequence's tape and output gradients and all parameters, and recomputes the norms'
    statistics and the attention weights. It writes the gradients of the sequence's initial memory
    and inputs, and its records of the gradient tape, from which the caller computes the others.
    """
    item = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, config.row_tile)[:, None]
    is_slot = row < config.slots
    is_input = (row >= config.slots) & (row < config.rows)
    block_stride = tl.num_programs(0).to(tl.int64) * step_count * config.rows
    grad_memory = tl.full((config.row_tile, config.width_tile), 0.0, tl.float32)
    step = step_count - 1
    while step >= 0:  # Triton 3.6's interpreter cannot take a `range` of a tensor
        index = item * step_count + step
        output_rows = Rows(grad_outputs + row * config.width, is_slot)
        grad_z = grad_memory + load_field(output_rows, index * config.slots * config.width, config)
        if config.gated:
            grad_z, grad_memory = backpropagate_gates(
                grad_z,
                tape + index * config.rows * config.tape.columns,
                gradient_tape + index * config.rows * config.gradients.columns,
                parameters + config.parameters.gates,
                config,
            )
        for count in tl.range(config.blocks, num_stages=1):
            block = config.blocks - 1 - count
            record_index = block * block_stride + index * config.rows
            # The patent variant's blocks leave the input rows unchanged.
            grad_block_input = backpropagate_block(
                tl.where(is_slot, grad_z, 0.0) if config.patent else grad_z,
                tape + record_index * config.tape.columns,
                gradient_tape + record_index * config.gradients.columns,
                parameters,
                block,
                config,
            )
            if config.patent:
                grad_block_input += tl.where(is_slot, 0.0, grad_z)
            grad_z = grad_block_input
        input_rows = Rows(grad_inputs + (row - config.slots) * config.width, is_input)
        input_offset = index * (config.rows - config.slots) * config.width
        store_columns(input_rows, input_offset, config.width, grad_z)
        grad_memory = tl.where(is_slot, grad_memory + grad_z if config.gated else grad_z, 0.0)
        if reset is not None:
            grad_memory = tl.where(tl.load(reset + index), 0.0, grad_memory)
        step -= 1
    slot_rows = Rows(grad_initial_memory + row * config.width, is_slot)
    store_columns(slot_rows, item * config.slots * config.width, config.width, grad_memory)


@triton.jit
def backpropagate_gates(
    grad: tl.tensor,
    records: tl.tensor,
    grad_records: tl.tensor,
    weight: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """Return the gradient of the candidate, and that of the previous memory through the gates."""
    rows = select_rows(records, config.tape.columns, config)
    grad_rows = select_rows(grad_records, config.gradients.columns, config)
    input_gate = load_field(rows, config.tape.gates, config)
    forget_gate = load_field(rows, config.tape.gates + config.width, config)
    candidate = load_field(rows, config.tape.candidate_tanh, config)
    memory = load_field(rows, config.tape.block_input, config)
    memory_tanh = load_field(rows, config.tape.memory_tanh, config)
    grad_input_logits = grad * candidate * input_gate * (1.0 - input_gate)
    grad_forget_logits = grad * memory * forget_gate * (1.0 - forget_gate)
    offset: tl.constexpr = config.gradients.gates
    store_columns(grad_rows, offset, config.width, grad_input_logits)
    store_columns(grad_rows, offset + config.width, config.width, grad_forget_logits)
    tl.debug_barrier()
    grad_tanh = backpropagate_linear(grad_rows, offset, weight, 2 * config.width, config)
    grad_memory = grad * forget_gate + grad_tanh * (1.0 - memory_tanh * memory_tanh)
    return grad * input_gate * (1.0 - candidate * candidate), grad_memory


@triton.jit
def backpropagate_block(
    grad: tl.tensor,
    records: tl.tensor,
    grad_records: tl.tensor,
    parameters: tl.tensor,
    block: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """Return the gradient of the block's input."""
    rows = select_rows(records, config.tape.columns, config)
    grad_rows = select_rows(grad_records, config.gradients.columns, config)
    block_parameters = parameters + block * config.parameters.block_stride
    residual = load_field(rows, config.tape.mlp_residual, config)
    norm = repeat_row(block_parameters + config.parameters.mlp_norm, config)
    offset = config.gradients.mlp_norm
    store_columns(grad_rows, offset, config.width, grad)
    grad = backpropagate_norm(grad, residual, norm, grad_rows, offset + config.width, config.width)

    grad_hidden = grad
    for count in tl.range(config.mlp_layers, num_stages=1):
        layer = config.mlp_layers - 1 - count
        layer_offset = config.gradients.mlp + layer * config.width
        hidden = load_field(rows, config.tape.mlp_inputs + layer * config.width, config)
        store_columns(grad_rows, layer_offset, config.width, grad_hidden)
        tl.debug_barrier()
        weight = parameters + config.parameters.mlp + layer * config.parameters.mlp_stride
        grad_hidden = backpropagate_linear(grad_rows, layer_offset, weight, config.width, config)
        grad_hidden = tl.where((layer > 0) & (hidden <= 0), 0.0, grad_hidden)
    grad += grad_hidden

    residual = load_attention_residual(rows, config)
    norm = repeat_row(block_parameters + config.parameters.attention_norm, config)
    offset = config.gradients.attention_norm
    store_columns(grad_rows, offset, config.width, grad)
    grad = backpropagate_norm(grad, residual, norm, grad_rows, offset + config.width, config.width)
    store_columns(grad_rows, config.gradients.attended, config.width, grad)
    tl.debug_barrier()
    backpropagate_attention(records, grad_records, config)
    tl.debug_barrier()
    weight = block_parameters + config.parameters.qkv_norm
    backpropagate_projection_norm(records, grad_records, weight, config)
    tl.debug_barrier()
    return grad + backpropagate_linear(
        grad_rows, config.gradients.qkv, block_parameters, config.projected_width, config
    )


@triton.jit
def backpropagate_linear(
    grad_rows: tl.tuple,
    offset: tl.tensor,
    weight: tl.tensor,
    out_width: tl.constexpr,
    config: tl.constexpr,
) -> Any:
    """g Wᵀ, for the output gradient g at `offset`."""
    return multiply_weight(grad_rows, offset, out_width, weight, 1, out_width, config.width, config)


@triton.jit
def backpropagate_norm(
    grad: tl.tensor,
    x: tl.tensor,
    norm: tl.tuple,
    grad_rows: tl.tuple,
    offset: tl.tensor,
    width: tl.constexpr,
) -> Any:
    """Return the gradient of the norm's input x, and store the terms of γ's at `offset`."""
    weight = load_columns(norm, 0, width, x.shape[1])
    normalized, scale = normalize(x, width)
    store_columns(grad_rows, offset, width, grad * normalized)
    grad *= weight
    mean = tl.sum(grad, 1, keep_dims=True) / width
    covariance = tl.sum(grad * normalized, 1, keep_dims=True) / width
    grad = (grad - mean - normalized * covariance) * scale
    return tl.where(tl.arange(0, x.shape[1])[None, :] < width, grad, 0.0)


@triton.jit
def backpropagate_projection_norm(
    records: tl.tensor, grad_records: tl.tensor, weight: tl.tensor, config: tl.constexpr
) -> None:
    width: tl.constexpr = config.projected_width // config.norm_groups
    offset: tl.constexpr = config.gradients.qkv_norm
    for start in tl.range(0, config.rows * config.norm_groups, config.group_tile, num_stages=1):
        groups = select_groups(records, config.tape.columns, start, config)
        grad_groups = select_groups(grad_records, config.gradients.columns, start, config)
        projected = load_columns(groups, config.tape.projected, width, config.group_width_tile)
        grad = load_columns(grad_groups, offset, width, config.group_width_tile)
        norm = select_groups(weight, 0, start, config)
        grad = backpropagate_norm(
            grad, projected, norm, grad_groups, offset + config.projected_width, width
        )
        store_columns(grad_groups, config.gradients.qkv, width, grad)


@triton.jit
def backpropagate_attention(
    records: tl.tensor, grad_records: tl.tensor, config: tl.constexpr
) -> None:
    """Store the gradients of Q, by a loop over the sources, then of K and V, by one over targets.

    So neither loop sums across the rows of a tile, which different warps hold.
    """
    rows = select_rows(records, config.tape.columns, config)
    grad_rows = select_rows(grad_records, config.gradients.columns, config)
    grad_query = tl.full((config.row_tile, config.head_tile, config.key_tile), 0.0, tl.float32)
    targets = load_targets(rows, grad_rows, config)
    for index in tl.range(config.rows, num_stages=1):
        source = repeat_row(records + index * config.tape.columns, config)
        key = load_heads(source, config.tape.qkv, "key", config)
        value = load_heads(source, config.tape.qkv, "value", config)
        grad_query += backpropagate_softmax(targets, key, value, config)[1] * key
    store_heads(grad_rows, config.gradients.qkv_norm, "query", grad_query, config)

    keys = load_heads(rows, config.tape.qkv, "key", config)
    values = load_heads(rows, config.tape.qkv, "value", config)
    grad_key, grad_value = tl.zeros_like(keys), tl.zeros_like(values)
    for index in tl.range(config.rows, num_stages=1):
        target = load_targets(
            repeat_row(records + index * config.tape.columns, config),
            repeat_row(grad_records + index * config.gradients.columns, config),
            config,
        )
        weight, grad_product = backpropagate_softmax(target, keys, values, config)
        grad_key += grad_product * target.query
        grad_value += weight * target.grad_attended
    store_heads(grad_rows, config.gradients.qkv_norm, "key", grad_key, config)
    store_heads(grad_rows, config.gradients.qkv_norm, "value", grad_value, config)


@triton.jit
def load_targets(rows: tl.tuple, grad_rows: tl.tuple, config: tl.constexpr) -> Any:
    return Targets(
        load_heads(rows, config.tape.qkv, "query", config),
        load_heads(rows, config.tape.log_sum_exp, "scalar", config),
        load_heads(rows, config.tape.attended, "output", config),
        load_heads(grad_rows, config.gradients.attended, "output", config),
    )


@triton.jit
def backpropagate_softmax(
    targets: tl.tuple, key: tl.tensor, value: tl.tensor, config: tl.constexpr
) -> Any:
    """Return the attention weight of each pair, and the gradient of its query · key."""
    weight = tl.exp(compute_scores(targets.query, key, config) - targets.log_sum_exp)
    difference = tl.sum(targets.grad_attended * (value - targets.attended), 2, keep_dims=True)
    return weight, weight * difference * config.key_size**-0.5
