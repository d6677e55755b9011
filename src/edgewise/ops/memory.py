"""A relational memory on sequences or nodes: one kernel where that serves, else the plain step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from edgewise.graph import Graph, by_target, packing_of
from edgewise.ops import dispatch, library, memory_step
from edgewise.ops.autograd import Tensors, run
from edgewise.ops.dispatch import Backend
from edgewise.ops.functions import attention
from edgewise.ops.memory_step import Attend, Form, Weights, Wiring
from edgewise.ops.tables import widened
from edgewise.ops.triton.memory_layout import get_padded_width, supports_sizes
from edgewise.torch_compat import are_transforms_active

MAX_ITEM_NODES = 512
"""The kernel gives each item to one thread, so it serves where a node's item has this many nodes
on average, or fewer. At width 64 their projections then fit a 512 kB cache."""
MAX_GPU_STEP_WORK = 2**26
"""The Triton kernel is chosen up to this batch · padded width². Each sequence reads all weights at
every step, so a larger batch should be faster in the plain step's matrix products. An estimate."""


def unroll(
    memory: Tensor,
    inputs: Tensor,
    gate_input: Tensor | None,
    reset: Tensor | None,
    parameters: Sequence[Tensor],
    form: Form,
    watcher: Attend | None,
) -> Tensor:
    """`memory_step.unroll`. A `watcher` does all the attending, which rules out the kernel."""

    def plain(tensors: Tensors, attend: Attend) -> Tensor:
        memory, inputs, gate_input, reset, _, *parameters = tensors
        return memory_step.unroll(memory, inputs, gate_input, reset, parameters, form, attend)

    tensors = memory, inputs, gate_input, reset, None, *parameters
    if watcher is None and _can_use_numba(memory):
        return _by_kernel("numba", tensors, form, plain)
    if watcher is None and _should_use_triton(memory, inputs, form):
        return _by_kernel("triton", [widened(x) for x in tensors], form, plain).to(memory.dtype)
    return plain(tensors, watcher or attention)


def step_on_nodes(
    memory: Tensor,
    inputs: Tensor,
    gate_input: Tensor | None,
    graph: Graph,
    parameters: Sequence[Tensor],
    form: Form,
    watcher: Attend | None,
) -> Tensor:
    """`memory_step.step`, where each item's input rows are its nodes and stay as they are."""

    def plain(tensors: Tensors, attend: Attend) -> Tensor:
        memory, inputs, gate_input, _, _, *parameters = tensors
        terms = inputs, None if gate_input is None else gate_input.squeeze(1)
        wiring, weights = Wiring.of_nodes(graph, memory.shape[1]), Weights.of(parameters, form)
        return memory_step.step(memory, *terms, wiring, weights, form, attend).unsqueeze(1)

    terms = memory, inputs, None if gate_input is None else gate_input.unsqueeze(1), None
    small = packing_of(graph).num_pairs <= MAX_ITEM_NODES * graph.num_targets
    if watcher is not None or not (small and _can_use_numba(memory)):
        return plain((*terms, None, *parameters), watcher or attention).squeeze(1)
    starts = by_target(graph.to_slots()).offsets
    return _by_kernel("numba", (*terms, starts, *parameters), form, plain).squeeze(1)


def _by_kernel(
    backend: Backend, tensors: Tensors, form: Form, plain: Callable[[Tensors, Attend], Tensor]
) -> Tensor:
    # The kernel knows one kind of gate and of projection. The others are special cases of those.
    memory, inputs, gate_input, reset, starts, *parameters = tensors
    width = memory.shape[2]
    if gate_input is not None and gate_input.shape[2] != 2 * width:
        narrow = gate_input, *parameters[-2:]
        gate_input, *parameters[-2:] = (x.repeat_interleave(width, dim=-1) for x in narrow)
    if form.patent:
        for at in range(0, 8 * form.blocks, 8):
            parameters[at] = torch.block_diag(*parameters[at].chunk(form.heads, dim=1))
    tensors = memory, inputs, gate_input, reset, starts, *parameters
    return run(_Unroll(backend, form, _may_need_gradients(tensors), plain), *tensors)


def _can_use_numba(memory: Tensor) -> bool:
    return (
        memory.is_cpu
        and memory.dtype.itemsize > 2
        and memory.shape[0] > 0
        and dispatch.allows_cpu_kernels()
        and not torch.is_autocast_enabled("cpu")
    )


def _should_use_triton(memory: Tensor, inputs: Tensor, form: Form) -> bool:
    batch, slots, width = memory.shape
    return (
        dispatch.allows_triton_kernels(memory)
        and memory.dtype != torch.float64
        and batch > 0
        and supports_sizes(form, width, slots + inputs.shape[2])
        and (
            dispatch.get_forced_backend() == "triton"
            or batch * get_padded_width(form, width) ** 2 <= MAX_GPU_STEP_WORK
        )
    )


def _may_need_gradients(tensors: Tensors) -> bool:
    # Inside `vmap`, a tensor does not show that it requires a gradient.
    return torch.is_grad_enabled() and (
        any(x is not None and x.requires_grad for x in tensors) or are_transforms_active()
    )


class _Unroll:
    def __init__(
        self, backend: Backend, form: Form, keep_tape: bool, plain: Callable[..., Tensor]
    ) -> None:
        self.backend, self.form, self.keep_tape, self.plain = backend, form, keep_tape, plain

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        return library.memory_forward[self.backend](list(inputs), list(self.form), self.keep_tape)

    def keep(
        self, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> tuple[Tensors, Tensors]:
        return inputs, outputs[1:]

    def backward(
        self, grad: Tensor, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> list[Tensor]:
        operator = library.memory_backward[self.backend]
        return operator(grad, *outputs, list(inputs), list(needed), list(self.form))

    def reference(self, inputs: Tensors) -> Tensor:
        with dispatch.backend("reference"):
            return self.plain(inputs, attention)
