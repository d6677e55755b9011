"""The relational memory against PyTorch's own layers, on sequences and graphs; large inputs."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import edgewise as ew
from benchmarks import harness

FEATURES = 40


class Case(NamedTuple):
    slots: int
    width: int
    heads: int
    batch: int
    steps: int
    training: bool

    def __str__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.slots} × {self.width}, {self.heads}; {self.batch}, {self.steps}; {mode}"

    def core(self, **options: int | None) -> ew.nn.RelationalMemory:
        sizes = self.slots, self.width // self.heads, self.heads
        return ew.nn.RelationalMemory(FEATURES, *sizes, **options)


CASES = {
    "targets": [
        Case(8, 256, 8, 128, 8, True),
        Case(4, 64, 4, 32, 100, True),
        Case(8, 64, 4, 1, 100, False),
    ],
    "other": [
        Case(5, 72, 3, 19, 37, True),
        Case(16, 128, 2, 48, 20, True),
        Case(1, 768, 4, 16, 30, True),
        Case(1, 768, 4, 1, 30, False),
    ],
    "step": [
        Case(8, 64, 4, 1, 1, False),
        Case(8, 256, 8, 1, 1, False),
        Case(4, 64, 4, 32, 1, True),
        Case(8, 256, 8, 16, 1, True),
    ],
}
ITEMS = [(1, 50), (128, 25), (8, 400), (1, 20_000)]
"""Batches for `GraphMemory`: the items, and the nodes in each."""


class Cell(nn.Module):
    """One block with unit gates, in PyTorch's own layers. The input row skips the MLP."""

    def __init__(self, core: ew.nn.RelationalMemory) -> None:
        super().__init__()
        block = core.blocks[0]
        self.heads = core.form.heads
        self.embed, self.qkv = _linear(core.embed), _linear(block.qkv)
        self.norms = nn.ModuleList([block.qkv_norm, block.attention_norm, block.mlp_norm])
        self.mlp = nn.Sequential(_linear(core.mlp[0]), nn.ReLU(), _linear(core.mlp[1]))
        self.from_input = _linear(core.gates_from_input)
        self.from_memory = _linear(core.gates_from_memory)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        embedded = self.embed(x)[:, None]
        return self.update(memory, embedded, embedded)

    def update(self, memory: Tensor, rows: Tensor, summary: Tensor) -> Tensor:
        projected = self.norms[0](self.qkv(torch.cat([memory, rows], dim=1)))
        query, key, value = _heads(projected, self.heads).chunk(3, dim=3)
        weights = (query[:, :, : memory.shape[1]] @ key.mT * key.shape[3] ** -0.5).softmax(-1)
        y = self.norms[1](memory + (weights @ value).transpose(1, 2).flatten(2))
        candidate = self.norms[2](y + self.mlp(y))
        gates = self.from_input(summary) + self.from_memory(memory.tanh())
        input_gate, forget_gate = gates.chunk(2, dim=2)
        return input_gate.sigmoid() * candidate.tanh() + (forget_gate + 1).sigmoid() * memory


class DenseGraphMemory(nn.Module):
    """`GraphMemory` in PyTorch's own layers, for items of one size, which need no padding."""

    def __init__(self, layer: ew.nn.GraphMemory) -> None:
        super().__init__()
        self.cell, self.reader = Cell(layer.core), layer.reader

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        nodes, reader = x.view(len(memory), -1, x.shape[1]), self.reader
        embedded = self.cell.embed(nodes)
        slots = self.cell.update(memory, embedded, embedded.mean(1, keepdim=True))
        parts = reader.query(nodes), reader.key(slots), reader.value(slots)
        found = scaled_dot_product_attention(*(_heads(part, reader.heads) for part in parts))
        return reader.output(found.transpose(1, 2).flatten(2)).flatten(0, 1)


def _heads(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(2, (heads, -1)).transpose(1, 2)


def _linear(ours: nn.Module) -> nn.Linear:
    layer = nn.Linear(*ours.weight.shape)
    layer.load_state_dict({"weight": ours.weight.T, "bias": ours.bias})
    return layer


def step_by_step(cell: Callable[..., Tensor], x: Tensor, memory: Tensor) -> Tensor:
    return torch.stack([memory := cell(now, memory) for now in x.unbind(1)], dim=1)


def compare(case: Case, rounds: int) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()
    core, x = case.core(), torch.randn(case.batch, case.steps, FEATURES)
    cell, memory = Cell(core), core.initial_memory(case.batch).requires_grad_(case.training)
    cells = {"eager": cell, "compiled": torch.compile(cell, dynamic=False)}
    if case.steps == 1:
        steps = {
            name: partial(f, x[:, 0], memory) for name, f in ({"ours": core.step} | cells).items()
        }
    else:
        steps = {"ours": lambda: core(x, memory)[0]}
        steps |= {name: partial(step_by_step, f, x, memory) for name, f in cells.items()}
    if case.training:
        steps = {
            name: harness.with_gradients(
                step, [memory, *(core if name == "ours" else cell).parameters()]
            )
            for name, step in steps.items()
        }
    with torch.inference_mode(not case.training):
        for peer in cells:
            ours, theirs = steps["ours"](), steps[peer]()
            harness.check(ours[0], theirs[0])
            if case.training:  # by norm, because rounding switches the odd ReLU on or off
                assert (ours[1] - theirs[1]).norm() < 1e-3 * theirs[1].norm()
        race = harness.race(steps, rounds)
    speedup = race.summary("ours", race.fastest(cells))
    harness.row(case, *map(race.milliseconds, steps), speedup)


def compare_on_items(rounds: int) -> None:
    torch.manual_seed(0)
    harness.header("Items × nodes", "Ours, ms", "Eager, ms", "Speed-up")
    layer = ew.nn.GraphMemory(64, mem_slots=8, num_heads=4)
    peer = DenseGraphMemory(layer)
    for (items, nodes), training in product(ITEMS, (False, True)):
        x, graph = torch.randn(items * nodes, 64), ew.Graph.complete([nodes] * items)
        x, memory = x.requires_grad_(training), layer.core.initial_memory(items)
        steps = {"ours": partial(layer, x, graph), "eager": partial(peer, x, memory)}
        if training:
            for name, module in zip(steps, (layer, peer), strict=True):
                steps[name] = harness.with_gradients(steps[name], [x, *module.parameters()])
        with torch.inference_mode(not training):
            harness.check(steps["ours"]()[0], steps["eager"]()[0])
            race = harness.race(steps, rounds)
        label = f"{items} × {nodes:,}; {'training' if training else 'inference'}"
        harness.row(label, *map(race.milliseconds, steps), race.summary("ours", "eager"))


def measure(name: str, step: harness.Step) -> None:
    """One call after a warm-up, timed while its memory is traced."""
    seconds = []

    def timed() -> None:
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)

    step()
    peak = harness.peak_bytes(timed)
    harness.row(name, f"{seconds[0]:.2f}", f"{peak / 1e6:,.0f}")


def long_sequence() -> None:
    case = Case(4, 64, 4, 8, 10_000, True)
    harness.header(str(case), "Seconds", "Peak MB")
    x = torch.randn(case.batch, case.steps, FEATURES)
    for steps in (None, 100):
        core = case.core(checkpoint_steps=steps)
        measure(f"checkpoint_steps={steps}", lambda core=core: core(x)[1].sum().backward())


def large_graph() -> None:
    harness.header("Width 64, 8 slots, 4 heads", "Seconds", "Peak MB")
    layer = ew.nn.GraphMemory(64, mem_slots=8, num_heads=4)
    blocks = [ew.nn.GPS(64, ew.nn.GCN(64, 64), ew.nn.GraphMemory(64, 8, 4)) for _ in range(2)]

    def stack(x: Tensor, graph: ew.Graph) -> Tensor:
        state = ew.nn.MemoryState()
        for block in blocks:
            x = block(x, graph, memory=state)
        return x

    for nodes in (100_000, 1_000_000):
        x = torch.randn(nodes, 64, requires_grad=True)
        graph = ew.Graph.from_edges(torch.randint(nodes, (2, 10 * nodes)), nodes)
        forward = partial(layer, x, graph)
        steps = {
            "GraphMemory, inference": torch.no_grad()(forward),
            "GraphMemory, training": harness.with_gradients(forward, [x, *layer.parameters()]),
            "two GPS blocks, inference": torch.no_grad()(partial(stack, x, graph)),
        }
        for name, step in steps.items():
            measure(f"{nodes:,} nodes: {name}", step)


def main() -> None:
    parts = [*CASES, "items", "long", "graph"]
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    harness.describe_machine()
    for part in options.parts:
        if part not in CASES:
            items = partial(compare_on_items, options.rounds)
            {"items": items, "long": long_sequence, "graph": large_graph}[part]()
            continue
        harness.header(
            "Slots × width, heads; batch, steps",
            "Ours, ms",
            "Eager, ms",
            "Compiled, ms",
            "Speed-up",
        )
        for case in CASES[part]:
            compare(case, options.rounds)


if __name__ == "__main__":
    main()
