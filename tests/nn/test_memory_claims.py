"""The behaviour that each claim of the patent application CN112119409A describes."""

import pytest
import torch
from memories import FEATURES, HEADS, SLOTS, WIDTH, assert_same, make_core, randn
from torch.nn.functional import layer_norm

import edgewise as ew

KEY, VALUE = 3, WIDTH // HEADS
PER_HEAD = 2 * KEY + VALUE


@pytest.fixture
def core():
    return make_core(variant="patent")


@pytest.fixture
def x(core):
    return randn(1, FEATURES)


@pytest.fixture
def memory(core):
    return randn(1, SLOTS, WIDTH)


def head_by_hand(block, head, memory, embedded):
    """One head's attention weights and proposal, from its own columns and parameters alone."""
    own = slice(head * PER_HEAD, (head + 1) * PER_HEAD)
    rows = torch.cat([memory, embedded])[:, head * VALUE : (head + 1) * VALUE]
    projected = rows @ block.qkv.weight[:, own] + block.qkv.bias[own]
    normed = layer_norm(projected, [PER_HEAD], block.qkv_norm.weight[own], block.qkv_norm.bias[own])
    query, key, value = normed.split([KEY, KEY, VALUE], dim=1)
    weights = (query[:SLOTS] @ key.T / KEY**0.5).softmax(1)
    return weights, weights @ value


def candidate_by_hand(core, memory, embedded):
    for block in core.blocks:
        proposals = [head_by_hand(block, head, memory, embedded)[1] for head in range(HEADS)]
        y = block.attention_norm(memory + torch.cat(proposals, dim=1))
        memory = block.mlp_norm(y + core.mlp[1](core.mlp[0](y).relu()))
    return memory


def attention_calls(core, x, memory):
    """The query, key, value, graph and result of each call to the operator in one step."""
    calls = []
    hook = core.attend.register_forward_hook(lambda _, given, out: calls.append((*given, out)))
    with hook, ew.backend("reference"):
        core.step(x, memory)
    return calls


def test_1_each_step_updates_the_slots_from_all_slots_and_the_input(core, x, memory):
    by_input, by_memory = torch.autograd.functional.jacobian(core.step, (x, memory))
    assert by_input.all() and by_memory.all()
    outputs, last = core(torch.stack([x, -x], dim=1), memory)
    assert torch.equal(outputs[:, 1], last)
    assert_same(last, core.step(-x, core.step(x, memory)))


def test_2_the_input_may_come_from_an_encoder_that_learns_through_the_memory(core):
    encoder = torch.nn.Linear(11, FEATURES).double()
    core(encoder(randn(2, 4, 11)))[1].square().sum().backward()
    assert encoder.weight.grad.all()


def test_3_a_head_has_its_own_sub_memory_and_parameters(core, x, memory):
    def proposals(core, memory):
        return attention_calls(core, x, memory)[0][-1]

    before, changed = proposals(core, memory), memory.clone()
    changed[..., VALUE:] = randn(1, SLOTS, VALUE)
    with torch.no_grad():
        for layer in (core.blocks[0].qkv, core.blocks[0].qkv_norm):
            layer.weight[..., PER_HEAD:] *= 2
    after = proposals(core, changed)
    assert torch.equal(before[:, 0], after[:, 0]) and (before[:, 1] != after[:, 1]).all()
    sonnet = make_core()
    assert (proposals(sonnet, memory) != proposals(sonnet, changed)).all()


def test_4_the_heads_run_in_one_call(core, x, memory):
    (call,) = attention_calls(core, x, memory)
    assert call[-1].shape == (SLOTS, HEADS, VALUE)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_5_proposals_are_joined_column_wise_in_every_block(x, memory, backend):
    core = make_core(variant="patent", gate_style=None, num_blocks=3)
    with ew.backend(backend):
        assert_same(core.step(x, memory)[0], candidate_by_hand(core, memory[0], core.embed(x)))


def test_6_queries_come_from_the_memory_and_keys_and_values_from_the_input_too(core, x, memory):
    (*before, _, out), (*after, _, _) = (attention_calls(core, y, memory)[0] for y in (x, -x))
    assert torch.equal(before[0], after[0])
    for one, other in zip(before[1:], after[1:], strict=True):
        assert torch.equal(one[:SLOTS], other[:SLOTS]) and (one[SLOTS] != other[SLOTS]).all()
    assert_same(out[:, 1], head_by_hand(core.blocks[0], 1, memory[0], core.embed(x))[1])


def test_7_scores_are_divided_by_the_root_of_the_key_width(core, x, memory):
    query, key, *_ = attention_calls(core, x, memory)[0]
    with ew.backend("reference"):
        weights = core.inspect(x[:, None], memory).attention[0, 0, 0]
    assert_same(weights, (torch.einsum("thk,shk->hts", query, key) / KEY**0.5).softmax(2))


def test_8_the_output_passes_through_a_feed_forward_network_and_gates(core, x, memory):
    embedded = core.embed(x)
    gates = core.gates_from_input(embedded) + core.gates_from_memory(memory[0].tanh())
    new = gates[:, :WIDTH].sigmoid() * candidate_by_hand(core, memory[0], embedded).tanh()
    assert_same(core.step(x, memory), new + (gates[:, WIDTH:] + 1).sigmoid() * memory)
    assert_same(make_core(variant="patent", input_bias=-99, forget_bias=99).step(x, memory), memory)


def test_9_the_feed_forward_network_is_an_mlp(x, memory):
    core = make_core(variant="patent", gate_style=None, attention_mlp_layers=3)
    block, (first, second, third) = core.blocks[0], core.mlp
    y = block.attention_norm(memory[0] + attention_calls(core, x, memory)[0][-1].flatten(1))
    assert_same(core.step(x, memory)[0], block.mlp_norm(y + third(second(first(y).relu()).relu())))


def test_10_a_vector_is_one_more_row(core, x, memory):
    graph = attention_calls(core, x, memory)[0][3]
    assert (graph.num_targets, graph.num_sources) == (SLOTS, SLOTS + 1)
    assert torch.equal(core.step(x, memory), core.step(x[:, None], memory))


def test_11_the_input_may_be_a_matrix(memory):
    core = make_core(variant="patent", gate_style=None, num_blocks=2, input_rows=4)
    x = randn(1, 4, FEATURES)
    assert_same(core.step(x, memory)[0], candidate_by_hand(core, memory[0], core.embed(x[0])))
