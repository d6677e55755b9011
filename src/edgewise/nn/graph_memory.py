"""A relational memory that reads the nodes of a graph, and that the nodes read back."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph, packing_of
from edgewise.graph.checks import whole_number
from edgewise.nn import options
from edgewise.nn.attention import Attention
from edgewise.nn.memory import RelationalMemory
from edgewise.nn.pooling import pool
from edgewise.ops import checks
from edgewise.ops.memory import step_on_nodes
from edgewise.torch_compat import get_backward_pass_id


def _backward_pass() -> int:
    """The number of the backward pass that is running, or −1."""
    return -1 if torch.compiler.is_compiling() else get_backward_pass_id()


class MemoryState:
    """Carries slots from one `GraphMemory` call to the next: across layers, or through time.

    Each call replaces `slots`, and starts from the initial memory if it finds None. Make a new
    state for each batch.
    """

    def __init__(self, slots: Float[Tensor, "items slots width"] | None = None) -> None:
        self.slots = slots
        self._backward_pass = _backward_pass()


class GraphMemory(nn.Module):
    """Each item's slots read its nodes, and its nodes read the slots: global reach at linear cost.

    Writing is one step of `RelationalMemory` with the item's nodes as the input rows, however many
    there are. So that their order does not matter, the gates see their mean, and so that the cost
    stays linear, only the slots are updated between blocks. Reading is cross-attention. The
    graph's edges are not used, only its items. Other options go to `RelationalMemory`.

    >>> layer, state = GraphMemory(16, mem_slots=4, num_heads=2), MemoryState()
    >>> layer(torch.randn(5, 16), Graph.complete([2, 3]), memory=state).shape, state.slots.shape
    (torch.Size([5, 16]), torch.Size([2, 4, 16]))
    """

    def __init__(self, width: int, mem_slots: int, num_heads: int = 1, **core: Any) -> None:
        super().__init__()
        options.heads(whole_number(width, "width", least=1), num_heads)
        for name in ("input_rows", "checkpoint_steps"):
            if name in core:
                raise TypeError(f"GraphMemory takes one step on any number of nodes; drop {name}")
        self.core = RelationalMemory(width, mem_slots, width // num_heads, num_heads, **core)
        self.reader = Attention(width, num_heads)

    def forward(
        self, x: Float[Tensor, "nodes width"], graph: Graph, *, memory: MemoryState | None = None
    ) -> Float[Tensor, "nodes width"]:
        """`write`, then `read`. Without `memory`, the slots start afresh and are dropped."""
        if memory is None:
            return self.read(x, graph, self.write(x, graph))
        if not isinstance(memory, MemoryState):
            raise TypeError(
                f"memory must be a MemoryState, got {type(memory).__name__}; "
                "wrap a tensor as MemoryState(slots)"
            )
        if not torch.compiler.is_compiling() and memory._backward_pass != _backward_pass():
            raise RuntimeError(
                "activation checkpointing repeated this call on a MemoryState that has moved on; "
                "pass the slots to the checkpointed function as a tensor, and wrap them there"
            )
        memory.slots = self.write(x, graph, memory.slots)
        return self.read(x, graph, memory.slots)

    def write(
        self,
        x: Float[Tensor, "nodes width"],
        graph: Graph,
        slots: Float[Tensor, "items slots width"] | None = None,
    ) -> Float[Tensor, "items slots width"]:
        """Return the slots after they have read the nodes. None stands for the initial memory."""
        core = self.core
        slots = core.checked_memory(slots, self._count_items(x, graph))
        gates = core.gates_from_input
        gate_input = None if gates is None else gates(core.embed(pool(x, graph)))
        cell = core.step_parameters(), core.form, core.watcher()
        return step_on_nodes(slots, core.embed(x), gate_input, graph, *cell)

    def read(
        self,
        x: Float[Tensor, "nodes width"],
        graph: Graph,
        slots: Float[Tensor, "items slots width"],
    ) -> Float[Tensor, "nodes width"]:
        """Return what each node finds in its item's slots."""
        source = self.core.checked_memory(slots, self._count_items(x, graph)).flatten(0, 1)
        return self.reader(x, graph.from_slots(self.core.mem_slots), source=source)

    def _count_items(self, x: Tensor, graph: Graph) -> int:
        options.nodes(x, None, graph)
        checks.shape(x, "x", "nodes, width", graph.num_targets, self.core.width)
        return packing_of(graph).target_sizes.shape[0]
