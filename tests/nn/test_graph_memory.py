import pytest
import torch
from memories import HEADS, SLOTS, WIDTH, assert_same, randn, randomised, run_with_gradients
from torch.utils.checkpoint import checkpoint

import edgewise as ew
from edgewise.nn import GraphMemory, MemoryState

SIZES = [4, 0, 1, 7]


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return randomised(GraphMemory(WIDTH, SLOTS, HEADS, key_size=3))


def ring(nodes):
    around = torch.arange(nodes)
    return ew.Graph.from_edges(torch.stack([around, around.roll(1)]), nodes)


def test_writing_is_a_step_on_a_matrix_whose_gates_see_the_mean(layer):
    x, slots, state = randn(4, WIDTH), randn(1, SLOTS, WIDTH), layer.core.state_dict()
    state["gates_from_input.weight"] = state["gates_from_input.weight"].repeat(4, 1) / 4
    core = ew.nn.RelationalMemory(WIDTH, SLOTS, 4, HEADS, input_rows=4, key_size=3).double()
    core.load_state_dict(state)
    assert_same(layer.write(x, ring(4), slots), core.step(x[None], slots))


@pytest.mark.parametrize(
    "options", [{}, {"num_blocks": 2, "variant": "patent", "gate_style": None}]
)
def test_items_are_independent_and_node_order_does_not_matter(options):
    torch.manual_seed(0)
    layer = randomised(GraphMemory(WIDTH, SLOTS, HEADS, key_size=3, **options))
    x, start = randn(sum(SIZES), WIDTH), randn(len(SIZES), SLOTS, WIDTH)
    together = MemoryState(start)
    out = layer(x, ew.Graph.complete(SIZES), memory=together)
    for item, (nodes, expected) in enumerate(zip(x.split(SIZES), out.split(SIZES), strict=True)):
        order, alone = torch.randperm(len(nodes)), MemoryState(start[item : item + 1])
        assert_same(layer(nodes[order], ring(len(nodes)), memory=alone), expected[order])
        assert_same(alone.slots[0], together.slots[item])


@pytest.mark.parametrize("sizes", [[0], [3], [4, 0, 1, 7, 0], [2] * 40 + [300] + [0, 5] * 9])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_blocks": 3, "gate_style": "memory"}, {"num_blocks": 2, "gate_style": None}],
)
def test_the_kernel_equals_the_plain_step_on_uneven_items(sizes, options):
    torch.manual_seed(0)
    layer = randomised(GraphMemory(WIDTH, SLOTS, HEADS, key_size=3, **options))
    graph, x = ew.Graph.complete(sizes), randn(sum(sizes), WIDTH)
    arguments = layer.core, x, randn(len(sizes), SLOTS, WIDTH)

    def write(x, slots):
        return (layer.write(x, graph, slots),)

    found = run_with_gradients(*arguments, write)
    with ew.backend("reference"):
        assert_same(found, run_with_gradients(*arguments, write))
    with torch.no_grad():
        assert torch.equal(write(*arguments[1:])[0], found[0])


def test_second_derivatives_match_finite_differences(layer):
    x, graph = randn(sum(SIZES), WIDTH).requires_grad_(), ew.Graph.complete(SIZES)
    assert torch.autograd.gradgradcheck(lambda x: layer.write(x, graph), x, fast_mode=True)


def test_every_node_reaches_every_other_along_a_linear_number_of_edges(layer):
    x = randn(50, WIDTH).requires_grad_()
    with ew.nn.record_attention(layer) as records:
        layer(x, ring(50))[0].sum().backward()
    assert x.grad.all()
    edges = {name: calls[0].graph.num_edges for name, calls in records.items()}
    assert edges == {"core": SLOTS * (SLOTS + 50), "reader": 50 * SLOTS}


def test_gps_carries_the_memory_from_layer_to_layer(layer):
    block = ew.nn.GPS(WIDTH, ew.nn.GCN(WIDTH, WIDTH), layer).double()
    x, graph, state = randn(9, WIDTH), ew.Graph.batch([ring(4), ring(5)]), MemoryState()
    hidden = block(x, graph, memory=state)
    assert_same(hidden, block(x, graph))
    assert not torch.allclose(block(hidden, graph, memory=state), block(hidden, graph))
    assert_same(state.slots, layer.write(hidden, graph, layer.write(x, graph)))


def test_it_learns_to_tell_a_graph_what_an_earlier_one_held():
    torch.manual_seed(0)
    layer = GraphMemory(WIDTH, SLOTS, HEADS, key_size=3).double()
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(60):
        before, after = (ew.Graph.complete(torch.randint(1, 6, (16,))) for _ in range(2))
        sign, state = randn(16, 1).sign(), MemoryState()
        layer(sign.repeat_interleave(before.sizes, 0).expand(-1, WIDTH), before, memory=state)
        out = layer(randn(after.num_targets, WIDTH), after, memory=state)
        loss = (out - sign.repeat_interleave(after.sizes, 0)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.05  # 1 without a memory


def test_compiles_without_graph_breaks(layer):
    x, graph = randn(sum(SIZES), WIDTH), ew.Graph.complete(SIZES)
    compiled, states = torch.compile(layer, fullgraph=True, backend="aot_eager"), []
    for call in (compiled, layer):
        states.append(MemoryState())
        call(x, graph, memory=states[-1])
    assert_same(states[0].slots, states[1].slots)


def test_checkpointing_needs_the_slots_as_a_tensor(layer):
    x, graph, slots = randn(4, WIDTH).requires_grad_(), ring(4), randn(1, SLOTS, WIDTH)

    def wrapping(x, slots):
        return layer(x, graph, memory=MemoryState(slots)).sum()

    found = torch.autograd.grad(checkpoint(wrapping, x, slots, use_reentrant=False), x)
    assert_same(found, torch.autograd.grad(wrapping(x, slots), x))
    with pytest.raises(RuntimeError, match="has moved on"):
        checkpoint(layer, x, graph, memory=MemoryState(), use_reentrant=False).sum().backward()


def test_bad_input_is_refused(layer):
    with pytest.raises(ValueError, match=r"memory must be .* = \[1, 3, 8\]"):
        layer(randn(4, WIDTH), ring(4), memory=MemoryState(randn(2, SLOTS, WIDTH)))
    with pytest.raises(TypeError, match="MemoryState"):
        layer(randn(4, WIDTH), ring(4), memory=randn(1, SLOTS, WIDTH))
    with pytest.raises(ValueError, match=r"x must be \[nodes, width\] = \[4, 8\]"):
        layer(randn(4, 5), ring(4))
