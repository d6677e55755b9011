"""The relational memory on a GPU: one launch for a whole sequence in each direction.

`tensors` are those of `edgewise.ops.numba.memory`, in float32 and without starts. The parameters'
gradients are matrix products and sums over the two tapes, so there are no atomic operations.
Nothing here reads a tensor's contents, so the host never waits for the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgewise.ops.memory_step import Form, check_kernel_arguments, get_parameter_shapes
from edgewise.ops.triton.memory_backward import unroll_backward
from edgewise.ops.triton.memory_forward import unroll_forward
from edgewise.ops.triton.memory_layout import KernelConfig, TuningOptions, build_config

TUNING_OPTIONS = TuningOptions(precision="ieee") if torch.version.hip else TuningOptions()
"""ROCm has no "tf32x3"."""


class _Arguments(NamedTuple):
    memory: Tensor
    inputs: Tensor
    gate_input: Tensor | None
    reset: Tensor | None
    parameters: Tensor
    """All of them, flattened and concatenated, so that the kernels can loop over layers."""


def result_shapes(tensors: Sequence[Any], fields: Sequence[Any], keep_tape: bool) -> Any:
    """Return the shapes of the outputs and of the tape."""
    config, (batch, steps) = _get_config(tensors, fields), tensors[1].shape[:2]
    record_count = batch * steps * config.rows if keep_tape else 0
    return (
        (batch, steps, config.slots, config.width),
        (config.blocks, record_count, config.tape.columns),
    )


def forward(
    tensors: Sequence[Any], fields: Sequence[Any], keep_tape: bool
) -> tuple[Tensor, Tensor]:
    form, config = Form._make(fields), _get_config(tensors, fields)
    memory, inputs, gate_input, _, _, *parameters = tensors
    batch, steps = inputs.shape[:2]
    shapes = [memory.shape, (len(memory), steps, config.rows - config.slots, config.width)]
    shapes += get_parameter_shapes(form, config.width, config.gated)
    shapes += [(batch, steps, 2 * config.width)] * config.gated
    floats = [memory, inputs, *parameters] + [gate_input] * config.gated
    check_kernel_arguments(floats, shapes, torch.float32)

    outputs, tape = map(memory.new_empty, result_shapes(tensors, fields, keep_tape))
    records, tape_steps = tape, steps
    if not keep_tape:
        records = memory.new_empty(config.blocks, batch * config.rows, config.tape.columns)
        tape_steps = 1
    with torch.cuda.device_of(memory):
        unroll_forward[batch,](
            *_prepare_arguments(tensors),
            outputs,
            records,
            steps,
            tape_steps,
            float(form.input_bias),
            float(form.forget_bias),
            config,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )
    return outputs, tape


def backward(
    grad: Tensor,
    tape: Tensor,
    tensors: Sequence[Any],
    needed: Sequence[bool],
    fields: Sequence[Any],
) -> list[Tensor]:
    assert tape.shape == result_shapes(tensors, fields, True)[1]
    config, arguments = _get_config(tensors, fields), _prepare_arguments(tensors)
    (batch, steps), tape = grad.shape[:2], tape.contiguous()
    gradient_tape = tape.new_empty(*tape.shape[:2], config.gradients.columns)
    grad_memory, grad_inputs = (tape.new_empty(x.shape) for x in tensors[:2])
    with torch.cuda.device_of(tape):
        unroll_backward[batch,](
            grad.contiguous(),
            arguments.reset,
            arguments.parameters,
            tape,
            gradient_tape,
            grad_memory,
            grad_inputs,
            steps,
            config,
            num_warps=config.warps,
            enable_fp_fusion=True,
        )
    gradients: list[Any] = [grad_memory, grad_inputs, None, None, None]
    # Backward may be called within autocast, which would round the products to half precision.
    with torch.autocast(tape.device.type, enabled=False):
        if needed[2]:
            grad_logits = gradient_tape[0].narrow(1, config.gradients.gates, 2 * config.width)
            gradients[2] = grad_logits.unflatten(0, (batch, steps, config.rows)).sum(2)
        if any(needed[5:]):
            gradients += _compute_parameter_gradients(tape, gradient_tape, config)
    return [gradients[index] for index, is_needed in enumerate(needed) if is_needed]


def _get_config(tensors: Sequence[Any], fields: Sequence[Any]) -> KernelConfig:
    memory, inputs, gate_input = tensors[:3]
    slots, width, input_rows = map(int, (*memory.shape[1:], inputs.shape[2]))
    gated = gate_input is not None
    return build_config(Form._make(fields), slots, slots + input_rows, width, gated, TUNING_OPTIONS)


def _prepare_arguments(tensors: Sequence[Any]) -> _Arguments:
    parameters = torch.cat([x.flatten() for x in tensors[5:]])
    return _Arguments._make(
        [*(x if x is None else x.contiguous() for x in tensors[:4]), parameters]
    )


def _compute_parameter_gradients(
    tape: Tensor, gradient_tape: Tensor, config: KernelConfig
) -> list[Tensor]:
    """Return the gradient of each weight and bias, in the order of `memory_step.Weights`."""
    width, projected_width = config.width, config.projected_width
    fields, grad_fields, gradients = config.tape, config.gradients, []

    def add_linear(blocks: slice, offset: int, grad_offset: int, out_width: int) -> None:
        x = tape[blocks, :, offset : offset + width].flatten(0, 1)
        grad = gradient_tape[blocks, :, grad_offset : grad_offset + out_width].flatten(0, 1)
        gradients.extend([x.T @ grad, grad.sum(0)])

    def add_norm(block: int, offset: int, norm_width: int) -> None:
        starts = offset + norm_width, offset
        gradients.extend(gradient_tape[block, :, i : i + norm_width].sum(0) for i in starts)

    for block in range(config.blocks):
        add_linear(slice(block, block + 1), fields.block_input, grad_fields.qkv, projected_width)
        add_norm(block, grad_fields.qkv_norm, projected_width)
        add_norm(block, grad_fields.attention_norm, width)
        add_norm(block, grad_fields.mlp_norm, width)
    for start in range(0, config.mlp_layers * width, width):
        add_linear(slice(None), fields.mlp_inputs + start, grad_fields.mlp + start, width)
    if config.gated:
        add_linear(slice(1), fields.memory_tanh, grad_fields.gates, 2 * width)
    return gradients
