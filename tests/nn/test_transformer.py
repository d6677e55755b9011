import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import edgewise as ew
from benchmarks.sequences import copy_weights

HEADS, WIDTH = 3, 18


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("causal", [False, True])
def test_equals_pytorchs_encoder_layer(norm, activation, causal):
    theirs = nn.TransformerEncoderLayer(
        WIDTH, HEADS, 23, 0.0, activation, batch_first=True, norm_first=norm == "pre"
    ).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = ew.nn.TransformerBlock(
        WIDTH, HEADS, norm=norm, activation=activation, hidden=23
    ).double()
    copy_weights(theirs, ours)
    x, lengths = randn(2, 7, WIDTH).requires_grad_(), torch.tensor([7, 4])
    real = torch.arange(7) < lengths[:, None]
    future = torch.ones(7, 7, dtype=torch.bool).triu(1) if causal else None
    results = (
        ours(x[real], ew.Graph.complete(lengths, causal=causal)),
        theirs(x, future, ~real)[real],
    )
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in results), rtol=0, atol=1e-11)


def test_cross_attention_equals_pytorchs():
    ours = ew.nn.Attention(WIDTH, HEADS, source_width=5).double()
    theirs = nn.MultiheadAttention(WIDTH, HEADS, kdim=5, vdim=5).double()
    maps = {"q": ours.query, "k": ours.key, "v": ours.value}
    theirs.load_state_dict(
        {f"{name}_proj_weight": linear.weight for name, linear in maps.items()}
        | {"in_proj_bias": torch.cat([linear.bias for linear in maps.values()])}
        | ours.output.state_dict(prefix="out_proj.")
    )
    x, source, bias = randn(4, WIDTH), randn(7, 5), randn(4, 7)
    with ew.nn.record_attention(ours) as records:
        out = ours(x, ew.Graph.complete(4, source_sizes=7), source=source, bias=bias.view(-1, 1))
    expected, weights = theirs(x, source, source, attn_mask=bias, average_attn_weights=False)
    assert_close(out, expected)
    assert_close(records[""][0].weights, weights.flatten(1).T)


@pytest.mark.parametrize("score", ["dot", "gat", "gatv2"])
def test_scores_with_edge_features_follow_their_formulas(score):
    layer = ew.nn.Attention(WIDTH, HEADS, score=score, edge_width=2).double()
    x, features = randn(5, WIDTH), randn(5, 5, 2)
    query = layer.query(x).view(5, 1, HEADS, -1)
    key = (layer.key(x) + layer.edge_key(features)).view(5, 5, HEADS, -1)
    value = (layer.value(x) + layer.edge_value(features)).view(5, 5, HEADS, -1)
    if score == "dot":
        scores = (query * key).sum(-1) / math.sqrt(6)
    else:
        scores = (layer.score_weight * nn.functional.leaky_relu(query + key, 0.2)).sum(-1)
    expected = layer.output((scores.softmax(1)[..., None] * value).sum(1).flatten(1))
    assert_close(layer(x, ew.Graph.complete(5), features.flatten(0, 1)), expected)


def test_swiglu():
    mlp, x = ew.nn.MLP(3, 5, 2, activation="swiglu"), torch.randn(7, 3)
    assert_close(mlp(x), mlp.contract(mlp.expand(x) * mlp.gate(x) * mlp.gate(x).sigmoid()))


def test_padding_is_never_read_and_comes_back_as_zeros():
    model, x = ew.nn.Transformer(WIDTH, HEADS, 2).double(), randn(3, 5, WIDTH)
    x[1, 2:] = x[2] = math.nan
    out = model(x, lengths=torch.tensor([5, 2, 0]))
    assert_close((out[:1], out[1:2, :2]), (model(x[:1]), model(x[1:2, :2])))
    assert not out[1, 2:].any()
    assert not out[2].any()


@pytest.mark.parametrize("options", [{}, {"rotary": True, "window": 3}, {"norm": "post"}])
@pytest.mark.parametrize("prompts", [[4, 4], [4, 1]])
def test_decoding_with_a_cache_equals_one_pass(prompts, options):
    model = ew.nn.Transformer(WIDTH, HEADS, 2, causal=True, **options).double()
    x, cache = randn(2, 7, WIDTH), ew.nn.KeyValueCache()
    expected = model(x)
    assert_close(model(x[:, :4], lengths=prompts, cache=cache)[:, 0], expected[:, 0])
    for step in range(3):
        at = torch.arange(2), torch.tensor(prompts) + step
        assert_close(model(x[at][:, None], cache=cache)[:, 0], expected[at])


def test_dropout_acts_in_training_only():
    x = randn(2, 5, WIDTH)
    for rate in "dropout", "attention_dropout":
        model = ew.nn.Transformer(WIDTH, HEADS, 1, **{rate: 0.5}).double()
        assert not torch.allclose(model(x), model(x))
        assert torch.equal(model.eval()(x), model(x))


def test_sinusoids_and_learned_positions():
    found = ew.nn.sinusoidal_encoding(torch.tensor([0, 100_000]), 3)
    far = [math.sin(1e5), math.cos(1e5), math.sin(1e5 / 1e4 ** (2 / 3))]
    assert_close(found, torch.tensor([[0, 1, 0], far]))
    learned = ew.nn.LearnedEncoding(3, 2)
    assert_close(learned(ew.nn.positions(ew.Graph.complete([1, 3]))), learned.weight[[0, 0, 1, 2]])
    with pytest.raises(IndexError, match="position 3"):
        learned(torch.tensor([3]))


def test_rotary_scores_depend_on_distance_alone():
    pair = randn(2, HEADS, 6)

    def score(*at):
        return ew.nn.rotary_encoding(pair, torch.tensor(at)).prod(0).sum(-1)

    assert_close(score(5, 2), score(1003, 1000))
    assert_close(score(4, 4), pair.prod(0).sum(-1))
    assert not torch.allclose(score(5, 2), score(5, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: ew.nn.Attention(16, 3), "does not divide"),
        (lambda m, x: ew.nn.TransformerBlock(6, 3, norm="batch"), "pre, post, joshi"),
        (lambda m, x: m(x[0]), r"\[batch, time, width\]"),
        (lambda m, x: m(x, lengths=[6, 1]), "at most 5"),
        (lambda m, x: m(x[0], ew.Graph.complete(4)), r"x must be \[targets, width\] = \[4"),
        (lambda m, x: m(x[0], ew.Graph.complete(5), torch.ones(25, 2)), "without edge_width"),
        (
            lambda m, x: m(x[0], ew.Graph.complete(5, source_sizes=7), cache=ew.nn.KeyValueCache()),
            "the cache holds",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ew.nn.Transformer(WIDTH, HEADS, 1), torch.randn(2, 5, WIDTH))
