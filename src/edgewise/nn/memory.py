"""The relational memory as a module: its weights, its options and the checks of its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from edgewise.graph import Graph
from edgewise.graph.checks import whole_number
from edgewise.nn import options, sonnet
from edgewise.nn.attend import Attend
from edgewise.ops import attention_weights, checks, memory_step
from edgewise.ops.dispatch import with_this_backend
from edgewise.ops.memory import unroll
from edgewise.ops.memory_step import Form, Weights
from edgewise.torch_compat import are_transforms_active, assert_in_graph, has_forward_hooks

GateStyle = Literal["unit", "memory"]
Variant = Literal["sonnet", "patent"]
Lengths = Int[Tensor, " batch"] | Sequence[int]


class MemoryTrace(NamedTuple):
    """What `RelationalMemory.inspect` saw. Without gates, both gates are None."""

    outputs: Float[Tensor, "batch time slots width"]
    input_gate: Float[Tensor, "batch time slots #width"] | None
    forget_gate: Float[Tensor, "batch time slots #width"] | None
    attention: Float[Tensor, "batch time blocks heads slots sources"]
    """Each slot's weights on the slots, and then on the input rows."""


class RelationalMemory(nn.Module):
    """A recurrent cell whose slots attend to one another and to the input (Santoro 2018).

    The function, options and initialisation are those of Sonnet 1.36, and the equations are in
    `edgewise.ops.memory_step`. A slot is `num_heads · head_size` wide. Gates tie the module to
    `input_rows` rows of input a step, by default one. `variant="patent"` gives each head its own
    columns of the memory, and updates only the slots. With `checkpoint_steps`, training keeps the
    activations of that many steps at a time, and recomputes the others.

    >>> core = RelationalMemory(5, mem_slots=3, head_size=4, num_heads=2)
    >>> outputs, memory = core(torch.randn(2, 7, 5))
    >>> outputs.shape, core.step(torch.randn(2, 5), memory).shape
    (torch.Size([2, 7, 3, 8]), torch.Size([2, 3, 8]))
    """

    def __init__(
        self,
        input_size: int,
        mem_slots: int,
        head_size: int,
        num_heads: int = 1,
        *,
        input_rows: int | None = None,
        key_size: int | None = None,
        num_blocks: int = 1,
        attention_mlp_layers: int = 2,
        gate_style: GateStyle | None = "unit",
        input_bias: float = 0.0,
        forget_bias: float = 1.0,
        variant: Variant = "sonnet",
        checkpoint_steps: int | None = None,
    ) -> None:
        super().__init__()
        if gate_style not in ("unit", "memory", None):
            raise ValueError(f"gate_style must be 'unit', 'memory' or None; got {gate_style!r}")
        options.one_of(variant, "variant", Variant)
        checks.number(input_bias, "input_bias")
        checks.number(forget_bias, "forget_bias")
        self.input_size = _count(input_size, "input_size")
        self.input_rows = 1 if input_rows is None else _count(input_rows, "input_rows")
        self.mem_slots = _count(mem_slots, "mem_slots")
        self.width = width = _count(head_size, "head_size") * _count(num_heads, "num_heads")
        self.form = Form(
            int(num_heads),
            _count(head_size if key_size is None else key_size, "key_size"),
            _count(num_blocks, "num_blocks"),
            _count(attention_mlp_layers, "attention_mlp_layers"),
            variant == "patent",
            float(input_bias),
            float(forget_bias),
        )
        self.gate_style = gate_style
        self.checkpoint_steps = (
            None if checkpoint_steps is None else _count(checkpoint_steps, "checkpoint_steps")
        )

        qkv_width = 2 * self.form.heads * self.form.key_size + width
        self.embed = _Linear(self.input_size, width)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleDict(
                {
                    "qkv": _Linear(head_size if self.form.patent else width, qkv_width),
                    "qkv_norm": nn.LayerNorm(qkv_width),
                    "attention_norm": nn.LayerNorm(width),
                    "mlp_norm": nn.LayerNorm(width),
                }
            )
            for _ in range(num_blocks)
        )
        self.mlp = nn.ModuleList(_Linear(width, width) for _ in range(attention_mlp_layers))
        gates = 2 * width if gate_style == "unit" else 2
        self.gates_from_input = _Linear(self.input_rows * width, gates) if gate_style else None
        self.gates_from_memory = _Linear(width, gates) if gate_style else None
        self.attend = Attend()

    @classmethod
    def from_sonnet(cls, variables: Mapping[str, Any], **options: Any) -> "RelationalMemory":
        """Build the module from Sonnet's variables, by name, and its constructor's options.

        The input sizes and the dtype come from the arrays.
        """
        return sonnet.load(cls, variables, options)

    def initial_memory(self, batch: int) -> Float[Tensor, "batch slots width"]:
        """Ones on each item's diagonal. Slots that start equal, as zeros do, stay equal."""
        one = memory_step.initial_memory(self.mem_slots, self.width, self.embed.weight)
        return one.expand(batch, -1, -1).clone()

    def forward(
        self,
        x: Float[Tensor, "batch time *rows features"],
        memory: Float[Tensor, "batch slots width"] | None = None,
        *,
        reset: Bool[Tensor, "batch time"] | None = None,
        lengths: Lengths | None = None,
    ) -> tuple[Float[Tensor, "batch time slots width"], Float[Tensor, "batch slots width"]]:
        """Return the memory after every step, and after each sequence's last.

        Where `reset` is True, the initial memory is restored before that step. Steps past
        `lengths` are padding, which affects nothing and comes back as zeros.
        """
        x, memory, real = self._checked(x, memory, reset, lengths, "batch", "time")
        if x.shape[1] == 0:
            return memory[:, None][:, :0], memory
        watcher = self.watcher()
        # torch.func does not support checkpointing.
        recomputes = torch.is_grad_enabled() and not are_transforms_active()
        if self.checkpoint_steps is None or watcher is not None or not recomputes:
            outputs = self._unroller(watcher)(x, memory, reset)
        else:
            outputs = self._checkpointed(x, memory, reset, self.checkpoint_steps)
        if real is None:
            return outputs, outputs[:, -1].clone()
        last = outputs[torch.arange(len(x), device=x.device), real.sum(1) - 1]
        return _where(real, outputs, 0), _where(real[:, 0], last, memory)

    def step(
        self,
        x: Float[Tensor, "batch *rows features"],
        memory: Float[Tensor, "batch slots width"] | None = None,
        *,
        reset: Bool[Tensor, " batch"] | None = None,
    ) -> Float[Tensor, "batch slots width"]:
        """Return the next memory, which is also the step's output."""
        x, memory, _ = self._checked(x, memory, reset, None, "batch")
        reset = None if reset is None else reset.unsqueeze(1)
        return self._unroller(self.watcher())(x.unsqueeze(1), memory, reset).squeeze(1)

    @torch.no_grad()
    def inspect(
        self,
        x: Float[Tensor, "batch time *rows features"],
        memory: Float[Tensor, "batch slots width"] | None = None,
        *,
        reset: Bool[Tensor, "batch time"] | None = None,
        lengths: Lengths | None = None,
    ) -> MemoryTrace:
        """Run as `forward` does, and return the gates and attention weights of every step."""
        x, memory, real = self._checked(x, memory, reset, lengths, "batch", "time")
        (batch, time, rows, _), slots = x.shape, self.mem_slots
        if batch == 0 or time == 0:
            raise ValueError(f"x holds no step to inspect: its shape is {list(x.shape)}")
        seen = []

        def watch(query: Tensor, key: Tensor, value: Tensor, graph: Graph) -> Tensor:
            weights = attention_weights(query, key, graph)
            seen.append(weights.view(batch, -1, slots + rows, self.form.heads)[:, :slots])
            return self.attend(query, key, value, graph)

        outputs = self._unroller(watch)(x, memory, reset)
        attention = torch.stack(seen, dim=1).movedim(-1, 2).unflatten(1, (time, -1))
        gates: Any = None, None
        layer = Weights.of(self.step_parameters(), self.form).gates
        if layer is not None and self.gates_from_input is not None:
            before = torch.cat([memory[:, None], outputs[:, :-1]], dim=1)
            if reset is not None:
                before = _where(reset, self.initial_memory(1), before)
            gate_input = self.gates_from_input(self.embed(x).flatten(2))
            gates = memory_step.gates(before, gate_input, layer)
        found = outputs, *gates, attention
        return MemoryTrace._make(
            part if part is None or real is None else _where(real, part, 0) for part in found
        )

    def step_parameters(self) -> list[Tensor]:
        """The parameters that meet the memory, in the order of `memory_step.Weights`."""
        layers = [layer for block in self.blocks for layer in block.values()] + [*self.mlp]
        if self.gates_from_memory is not None:
            layers.append(self.gates_from_memory)
        return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]

    def checked_memory(self, memory: Tensor | None, batch: int) -> Tensor:
        """Return `memory` if it fits this module and batch, or the initial memory for None."""
        if memory is None:
            return self.initial_memory(batch)
        self._check_floats(memory, "memory")
        checks.shape(memory, "memory", "batch, slots, width", batch, self.mem_slots, self.width)
        return memory

    def watcher(self) -> Attend | None:
        """The attention module if hooks wait on it, as those of `record_attention` do."""
        return self.attend if has_forward_hooks(self.attend) else None

    def extra_repr(self) -> str:
        return f"mem_slots={self.mem_slots}, gate_style={self.gate_style!r}, {self.form}"

    def _unroller(self, watcher: Any) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """Bind the parameters now: `functional_call` may restore others before a recomputation."""
        embed, gates = self.embed, self.gates_from_input
        embed_layer = embed.weight, embed.bias
        gate_layer = None if gates is None else (gates.weight, gates.bias)
        parameters, form, width = self.step_parameters(), self.form, self.width

        def run(x: Tensor, memory: Tensor, reset: Tensor | None) -> Tensor:
            batch, time, rows, _ = x.shape
            embedded, gate_input = memory_step.linear(x.flatten(0, 2), embed_layer), None
            if gate_layer is not None:
                gate_input = memory_step.linear(embedded.view(-1, rows * width), gate_layer)
                gate_input = gate_input.view(batch, time, gate_input.shape[1])
            embedded = embedded.view(batch, time, rows, width)
            return unroll(memory, embedded, gate_input, reset, parameters, form, watcher)

        return run

    def _checkpointed(self, x: Tensor, memory: Tensor, reset: Tensor | None, steps: int) -> Tensor:
        parts, repeatable = [], with_this_backend(self._unroller(None))
        for number, segment in enumerate(x.split(steps, dim=1)):
            flags = None if reset is None else reset[:, number * steps : (number + 1) * steps]
            parts.append(checkpoint(repeatable, segment, memory, flags, use_reentrant=False))
            memory = parts[-1][:, -1].clone()
        return torch.cat(parts, dim=1)

    def _checked(
        self, x: Tensor, memory: Tensor | None, reset: Any, lengths: Any, *axes: str
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return x with an axis of rows and no padding left, the memory, and the real steps."""
        self._check_floats(x, "x")
        lead, given = len(axes), x.shape
        if x.dim() == lead + 1:
            x = x.unsqueeze(lead)
        rows = self.input_rows if self.gate_style else None
        if x.dim() != lead + 2 or x.shape[-1] != self.input_size or rows not in (None, x.shape[-2]):
            middle = {None: "any rows or no such axis, ", 1: ""}.get(rows, f"{rows} rows, ")
            raise ValueError(
                f"x must be [{', '.join(axes)}, {middle}{self.input_size} features], got "
                f"{list(given)}; input_size and input_rows set these sizes"
            )
        if reset is not None:
            if not isinstance(reset, Tensor) or reset.dtype != torch.bool:
                found = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
                raise TypeError(f"reset must be a tensor of torch.bool, got {found}")
            checks.shape(reset, "reset", ", ".join(axes), *x.shape[:lead])
            if reset.device != x.device:
                raise ValueError(f"reset is on {reset.device} but x is on {x.device}")
        memory = self.checked_memory(memory, x.shape[0])
        if lengths is None:
            return x, memory, None
        real = _real_steps(lengths, x.shape[0], x.shape[1]).to(x.device)
        return _where(real, x, 0), memory, real

    def _check_floats(self, x: Any, name: str) -> None:
        weight = self.embed.weight
        if isinstance(x, Tensor) and x.device != weight.device:
            raise ValueError(f"{name} is on {x.device} but the module is on {weight.device}")
        checks.floats(x, name, weight.device)
        checks.same_type(x, name, weight, "the module")


class _Linear(nn.Module):
    """x W + b with Sonnet's layout, `[in, out]`, and its initialisation."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_width, out_width))
        self.bias = nn.Parameter(torch.empty(out_width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        spread = self.weight.shape[0] ** -0.5
        nn.init.trunc_normal_(self.weight, std=spread, a=-2 * spread, b=2 * spread)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return memory_step.linear(x, (self.weight, self.bias))


def _count(number: Any, name: str) -> int:
    return whole_number(number, name, least=1)


def _real_steps(lengths: Any, batch: int, time: int) -> Bool[Tensor, "batch time"]:
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise TypeError(f"lengths must be whole numbers, got {lengths.dtype}")
    checks.shape(lengths, "lengths", "batch", batch)
    real = torch.arange(time, device=lengths.device) < lengths[:, None]
    fits = (real.sum(1) == lengths).all()
    if torch.compiler.is_compiling():
        assert_in_graph(fits, "lengths must be between 0 and the number of steps")
    elif not fits:
        raise ValueError(f"lengths must be between 0 and {time}, got {lengths.tolist()}")
    return real


def _where(flags: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    """`torch.where` with flags for the leading axes."""
    axes = max(chosen.dim(), otherwise.dim() if isinstance(otherwise, Tensor) else 0)
    return torch.where(flags.view(*flags.shape, *[1] * (axes - flags.dim())), chosen, otherwise)
