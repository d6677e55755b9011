"""The relational memory in plain PyTorch: the specification, on any device.

With M the memory, E the embedded input rows and N a layer norm, one step is

    Z = [M; E]
    for each block:   Q, K, V = N(Z W + b)
                      Y = N(Z + attention(Q, K, V))
                      Z = N(Y + MLP(Y))
    i, f = σ(gate_input + tanh(M) W + b + [input_bias, forget_bias])
    M' = i · tanh(the slots' rows of Z) + f · M
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor
from torch.nn.functional import layer_norm

from edgewise.graph import Graph, Packing, packing_of, remember
from edgewise.graph.checks import within_limit
from edgewise.graph.packing import Band
from edgewise.graph.structure import banded

EPSILON = 1e-5

Attend = Callable[[Tensor, Tensor, Tensor, Graph], Tensor]
Layer = Sequence[Tensor]
"""A weight and a bias."""


class Form(NamedTuple):
    heads: int
    key_size: int
    blocks: int
    mlp_layers: int
    patent: bool
    """Each head projects and normalises its own columns, and only the slots are updated."""
    input_bias: float
    forget_bias: float


class Weights(NamedTuple):
    blocks: list[list[Layer]]
    """For each block: the projection to Q, K and V, its norm, and the norms that give Y and Z."""
    mlp: list[Layer]
    gates: Layer | None
    """With the two constants added to its bias."""

    @staticmethod
    def of(parameters: Sequence[Tensor], form: Form) -> "Weights":
        """Group a flat list of weights and biases, which is in the order of these fields."""
        layers: list[Layer] = [parameters[at : at + 2] for at in range(0, len(parameters), 2)]
        blocks = [layers[4 * block : 4 * block + 4] for block in range(form.blocks)]
        rest = layers[4 * form.blocks :]
        if len(rest) == form.mlp_layers:
            return Weights(blocks, rest, None)
        input_gate, forget_gate = rest[-1][1].chunk(2)
        bias = torch.cat([input_gate + form.input_bias, forget_gate + form.forget_bias])
        return Weights(blocks, rest[:-1], (rest[-1][0], bias))


class Wiring(NamedTuple):
    """Who reads whom in Z, whose rows are each item's slots followed by its input rows."""

    order: Int64[Tensor, " rows"]
    """Arranges Z from all slots followed by all input rows."""
    slots: Int64[Tensor, " targets"]
    to_slots: Graph
    to_all: Graph | None
    """None where the input rows stay as they are."""

    @staticmethod
    def of(packing: Packing, slots: int, to_all: Graph | None = None) -> "Wiring":
        """The targets of `packing` are the slots, and its sources are the rows of Z."""
        sizes = packing.source_sizes
        inputs = packing.num_sources - packing.num_targets
        items = (
            torch.repeat_interleave(packing.target_sizes, output_size=packing.num_targets),
            torch.repeat_interleave(sizes - slots, output_size=inputs),
        )
        places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(slots, device=sizes.device)
        order = torch.cat(items).argsort(stable=True)
        return Wiring(order, places.flatten(), banded(packing, Band()), to_all)

    @staticmethod
    def of_nodes(graph: Graph, slots: int) -> "Wiring":
        """`graph.to_slots`, with each item's slots among the sources as well."""

        def build() -> Wiring:
            packing = packing_of(graph.to_slots(slots))
            within_limit(packing.num_sources + packing.num_targets, "nodes")
            joined = replace(
                packing,
                source_sizes=packing.source_sizes + slots,
                num_sources=packing.num_sources + packing.num_targets,
                num_pairs=packing.num_pairs + slots * packing.num_targets,
            )
            return Wiring.of(joined, slots)

        return remember(graph, f"wiring {slots}", build)


def step(
    memory: Float[Tensor, "items slots width"],
    inputs: Float[Tensor, "rows width"],
    gate_input: Float[Tensor, "items gates"] | None,
    wiring: Wiring,
    weights: Weights,
    form: Form,
    attend: Attend,
) -> Float[Tensor, "items slots width"]:
    groups = form.heads if form.patent else 1
    rows = torch.cat([memory.flatten(0, 1), inputs])
    rows = rows if memory.shape[0] == 1 else rows.index_select(0, wiring.order)
    for number, (qkv, qkv_norm, attention_norm, mlp_norm) in enumerate(weights.blocks, 1):
        query, key, value = _split(_norm(linear(rows, qkv), qkv_norm, groups), form)
        # Nothing reads the input rows after the last block, so it leaves them out.
        if wiring.to_all is None or number == form.blocks:
            graph = wiring.to_slots
            query, targets = (x.index_select(0, wiring.slots) for x in (query, rows))
        else:
            graph, targets = wiring.to_all, rows
        y = _norm(targets + attend(query, key, value, graph).flatten(1), attention_norm)
        z = _norm(y + _mlp(y, weights.mlp), mlp_norm).to(rows.dtype)
        if number < form.blocks:
            rows = rows.index_copy(0, wiring.slots, z) if wiring.to_all is None else z
    candidate = z.view(memory.shape)
    if weights.gates is None or gate_input is None:
        return candidate
    input_gate, forget_gate = gates(memory, gate_input, weights.gates)
    return input_gate * candidate.tanh() + forget_gate * memory


def gates(
    memory: Float[Tensor, "*items slots width"],
    gate_input: Float[Tensor, "*items gates"],
    layer: Layer,
) -> tuple[Tensor, ...]:
    """The input gate and the forget gate."""
    return (gate_input.unsqueeze(-2) + linear(memory.tanh(), layer)).sigmoid().chunk(2, dim=-1)


def unroll(
    memory: Float[Tensor, "batch slots width"],
    inputs: Float[Tensor, "batch time rows width"],
    gate_input: Float[Tensor, "batch time gates"] | None,
    reset: Bool[Tensor, "batch time"] | None,
    parameters: Sequence[Tensor],
    form: Form,
    attend: Attend,
) -> Float[Tensor, "batch time slots width"]:
    """The memory after each step."""
    (batch, slots, width), (time, rows) = memory.shape, inputs.shape[1:3]
    size, weights = slots + rows, Weights.of(parameters, form)
    to_all = None
    if form.blocks > 1 and not form.patent:
        to_all = banded(Packing.uniform(batch, size, size, memory.device), Band())
    wiring = Wiring.of(Packing.uniform(batch, slots, size, memory.device), slots, to_all)
    initial = initial_memory(slots, width, memory)
    terms = [None] * time if gate_input is None else gate_input.unbind(1)
    outputs = []
    for now, (embedded, term) in enumerate(zip(inputs.unbind(1), terms, strict=True)):
        if reset is not None:
            memory = torch.where(reset[:, now, None, None], initial, memory)
        memory = step(memory, embedded.flatten(0, 1), term, wiring, weights, form, attend)
        outputs.append(memory)
    return torch.stack(outputs, dim=1)


def get_parameter_shapes(form: Form, width: int, gated: bool) -> list[tuple[int, ...]]:
    """The shapes that the kernels take, with full projections and a gate for each column."""
    projected = 2 * form.heads * form.key_size + width
    weights = [(width, projected), (projected,), (width,), (width,)] * form.blocks
    weights += [(width, width)] * form.mlp_layers + [(width, 2 * width)] * gated
    return [shape for weight in weights for shape in (weight, weight[-1:])]


def check_kernel_arguments(
    tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> None:
    """A user can replace a module's layers, and the kernels read them without bounds checks."""
    for x, shape in zip(tensors, shapes, strict=True):
        if x.shape != shape or x.dtype is not dtype:
            raise ValueError(
                f"a layer of the memory does not fit the others: expected {dtype} {list(shape)}, "
                f"got {x.dtype} {list(x.shape)}"
            )


def initial_memory(slots: int, width: int, like: Tensor) -> Float[Tensor, "slots width"]:
    return torch.eye(slots, width, dtype=like.dtype, device=like.device)


def linear(x: Tensor, layer: Layer) -> Tensor:
    """x W + b. A W with fewer rows than x has columns holds the blocks of a block diagonal."""
    weight, bias = layer
    groups = x.shape[-1] // weight.shape[0]
    if groups == 1 and x.dim() == 2:
        return torch.addmm(bias, x, weight)
    if groups == 1:
        return torch.nn.functional.linear(x, weight.T, bias)
    parts = x.unflatten(1, (groups, -1)), weight.unflatten(1, (groups, -1))
    return torch.einsum("rgi,igo->rgo", *parts).flatten(1) + bias


def _norm(x: Tensor, layer: Layer, groups: int = 1) -> Tensor:
    weight, bias = layer
    if groups == 1:
        return layer_norm(x, weight.shape, weight, bias, EPSILON)
    parts = x.unflatten(1, (groups, -1))
    return torch.addcmul(bias, layer_norm(parts, parts.shape[2:], eps=EPSILON).flatten(1), weight)


def _split(projected: Tensor, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """The columns run head by head. Copying keys and values here spares both passes doing so."""
    by_head = projected.unflatten(1, (form.heads, -1))
    sizes = form.key_size, form.key_size, by_head.shape[2] - 2 * form.key_size
    query, key, value = by_head.split(sizes, dim=2)
    return query, key.contiguous(), value.contiguous()


def _mlp(x: Tensor, layers: list[Layer]) -> Tensor:
    for layer in layers[:-1]:
        x = linear(x, layer).relu()
    return linear(x, layers[-1])
