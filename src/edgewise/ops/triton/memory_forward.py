"""The relational memory's forward kernel. The equations are in `edgewise.ops.memory_step`."""

from typing import Any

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
    tanh,
)


@triton.jit(do_not_specialize=["reset", "step_count", "tape_steps"])
def unroll_forward(
    initial_memory: tl.tensor,
    inputs: tl.tensor,
    gate_input: tl.tensor,
    reset: tl.tensor,
    parameters: tl.tensor,
    outputs: tl.tensor,
    tape: tl.tensor,
    step_count: tl.tensor,
    tape_steps: tl.tensor,
    input_bias: tl.tensor,
    forget_bias: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A program owns one sequence, and holds its memory in registers through all steps.

    It reads the sequence's inputs and all parameters, and writes the sequence's outputs and its
    records of the tape. With `tape_steps=1`, each step overwrites the records of the previous one.
    """
    item = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, config.row_tile)[:, None]
    is_slot = row < config.slots
    is_input = (row >= config.slots) & (row < config.rows)
    step_stride: tl.constexpr = config.rows * config.tape.columns
    block_stride = tl.num_programs(0).to(tl.int64) * tape_steps * step_stride
    slot_rows = Rows(initial_memory + row * config.width, is_slot)
    memory = load_field(slot_rows, item * config.slots * config.width, config)
    step = 0
    while step < step_count:  # Triton 3.6's interpreter cannot take a `range` of a tensor
        index = item * step_count + step
        records = tape + (item * tape_steps + step % tape_steps) * step_stride
        if reset is not None:
            column = tl.arange(0, config.width_tile)[None, :]
            identity = (row == column) & (column < config.width)
            memory = tl.where(tl.load(reset + index), identity.to(tl.float32), memory)
        input_rows = Rows(inputs + (row - config.slots) * config.width, is_input)
        input_offset = index * (config.rows - config.slots) * config.width
        z = tl.where(is_slot, memory, load_field(input_rows, input_offset, config))
        if config.gated:
            rows = select_rows(records, config.tape.columns, config)
            store_columns(rows, config.tape.memory_tanh, config.width, tanh(z))
        for block in tl.range(config.blocks, num_stages=1):
            updated = apply_block(z, records + block * block_stride, parameters, block, config)
            z = tl.where(is_slot, updated, z) if config.patent else updated
        if config.gated:
            terms = gate_input + index * 2 * config.width
            input_gate = compute_gate(records, parameters, terms, 0, input_bias, config)
            forget_gate = compute_gate(records, parameters, terms, 1, forget_bias, config)
            candidate = tanh(z)
            store_columns(rows, config.tape.candidate_tanh, config.width, candidate)
            z = input_gate * candidate + forget_gate * memory
        memory = z
        output_rows = Rows(outputs + row * config.width, is_slot)
        store_columns(output_rows, index * config.slots * config.width, config.width, memory)
        tl.debug_barrier()  # the next step may overwrite these records
        step += 1


@triton.jit
def apply_block(
    z: tl.tensor, records: tl.tensor, parameters: tl.tensor, block: tl.tensor, config: tl.constexpr
) -> Any:
    rows = select_rows(records, config.tape.columns, config)
    block_parameters = parameters + block * config.parameters.block_stride
    store_columns(rows, config.tape.block_input, config.width, z)
    tl.debug_barrier()
    for start in tl.range(0, config.projected_width, config.width_tile, num_stages=1):
        projected = apply_linear(
            rows, config.tape.block_input, block_parameters, config.projected_width, start, config
        )
        store_columns(
            rows, config.tape.projected + start, config.projected_width - start, projected
        )
    tl.debug_barrier()
    normalize_projection(records, block_parameters + config.parameters.qkv_norm, config)
    tl.debug_barrier()
    apply_attention(records, config)
    tl.debug_barrier()
    norm = repeat_row(block_parameters + config.parameters.attention_norm, config)
    y = apply_norm(load_attention_residual(rows, config), norm, config.width, config.width)
    hidden = y
    for layer in tl.range(config.mlp_layers, num_stages=1):
        offset = config.tape.mlp_inputs + layer * config.width
        store_columns(rows, offset, config.width, tl.where((layer > 0) & (hidden < 0), 0.0, hidden))
        tl.debug_barrier()
        weight = parameters + config.parameters.mlp + layer * config.parameters.mlp_stride
        hidden = apply_linear(rows, offset, weight, config.width, 0, config)
    residual = y + hidden
    store_columns(rows, config.tape.mlp_residual, config.width, residual)
    norm = repeat_row(block_parameters + config.parameters.mlp_norm, config)
    return apply_norm(residual, norm, config.width, config.width)


@triton.jit
def apply_linear(
    rows: tl.tuple,
    offset: tl.tensor,
    weight: tl.tensor,
    out_width: tl.constexpr,
    start: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """One tile of x W + b, from column `start` on, for the field x at `offset`."""
    column_count = out_width - start
    bias = repeat_row(weight + config.width * out_width, config)
    return load_columns(bias, start, column_count, config.width_tile) + multiply_weight(
        rows, offset, config.width, weight + start, out_width, 1, column_count, config
    )


@triton.jit
def apply_norm(x: tl.tensor, norm: tl.tuple, width: tl.constexpr, bias_offset: tl.constexpr) -> Any:
    """The layer norm whose γ is at `norm`, and whose β is `bias_offset` after it."""
    weight = load_columns(norm, 0, width, x.shape[1])
    bias = load_columns(norm, bias_offset, width, x.shape[1])
    normalized, _ = normalize(x, width)
    return normalized * weight + bias


@triton.jit
def normalize_projection(records: tl.tensor, weight: tl.tensor, config: tl.constexpr) -> None:
    width: tl.constexpr = config.projected_width // config.norm_groups
    for start in tl.range(0, config.rows * config.norm_groups, config.group_tile, num_stages=1):
        groups = select_groups(records, config.tape.columns, start, config)
        projected = load_columns(groups, config.tape.projected, width, config.group_width_tile)
        norm = select_groups(weight, 0, start, config)
        qkv = apply_norm(projected, norm, width, config.projected_width)
        store_columns(groups, config.tape.qkv, width, qkv)


@triton.jit
def apply_attention(records: tl.tensor, config: tl.constexpr) -> None:
    """All rows and heads attend to one source row at a time, with an online softmax."""
    rows = select_rows(records, config.tape.columns, config)
    query = load_heads(rows, config.tape.qkv, "query", config)
    maximum = tl.full((config.row_tile, config.head_tile, 1), float("-inf"), tl.float32)
    total = tl.full((config.row_tile, config.head_tile, 1), 0.0, tl.float32)
    attended = tl.full((config.row_tile, config.head_tile, config.value_tile), 0.0, tl.float32)
    for source_index in tl.range(config.rows, num_stages=1):
        source = repeat_row(records + source_index * config.tape.columns, config)
        key = load_heads(source, config.tape.qkv, "key", config)
        value = load_heads(source, config.tape.qkv, "value", config)
        score = compute_scores(query, key, config)
        new_maximum = tl.maximum(maximum, score)
        rescale, weight = tl.exp(maximum - new_maximum), tl.exp(score - new_maximum)
        total = total * rescale + weight
        attended = attended * rescale + weight * value
        maximum = new_maximum
    store_heads(rows, config.tape.attended, "output", attended / total, config)
    store_heads(rows, config.tape.log_sum_exp, "scalar", maximum + tl.log(total), config)


@triton.jit
def compute_gate(
    records: tl.tensor,
    parameters: tl.tensor,
    terms: tl.tensor,
    gate: tl.constexpr,
    bias: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """Store and return the input gate (`gate=0`) or the forget gate (`gate=1`)."""
    rows, start = select_rows(records, config.tape.columns, config), gate * config.width
    weight = parameters + config.parameters.gates
    logits = load_field(repeat_row(terms, config), start, config) + bias
    logits += apply_linear(rows, config.tape.memory_tanh, weight, 2 * config.width, start, config)
    values = tl.sigmoid(logits)
    store_columns(rows, config.tape.gates + start, config.width, values)
    return values
