"""Sequences: the operator against PyTorch's attention, and `Transformer` against its encoder."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import edgewise as ew
from benchmarks import harness


def direct(query: Tensor, key: Tensor, value: Tensor, batch: int, causal: bool) -> Tensor:
    views = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (query, key, value))
    return scaled_dot_product_attention(*views, is_causal=causal).transpose(1, 2).flatten(0, 1)


def operator(rounds: int) -> None:
    harness.header("Batch × tokens", "Heads × width", "Causal", "PyTorch, ms", "Speed-up")
    for batch, tokens, heads, width in [
        (64, 16, 4, 16), (1, 256, 4, 16), (8, 128, 4, 16), (8, 512, 4, 16), (1, 2048, 8, 64),
    ]:  # fmt: skip
        for causal in (False, True):
            rows = [torch.randn(batch * tokens, heads, width, requires_grad=True) for _ in range(3)]
            graph = ew.Graph.complete([tokens] * batch, causal=causal)
            ours = harness.with_gradients(partial(ew.attention, *rows, graph), rows)
            theirs = harness.with_gradients(partial(direct, *rows, batch, causal), rows)
            harness.check(ours(), theirs())
            race = harness.race({"ours": ours, "peer": theirs}, rounds)
            shape = f"{batch} × {tokens}", f"{heads} × {width}", "yes" if causal else "no"
            harness.row(*shape, race.milliseconds("peer"), race.summary("ours", "peer"))


def windows() -> None:
    harness.header("Tokens, window of 256", "Edges", "ms", "Peak, MB")
    for tokens in (25_000, 50_000, 100_000):
        rows = [torch.randn(tokens, 4, 16, requires_grad=True) for _ in range(3)]
        graph = ew.Graph.complete(tokens, window=256)
        step = harness.with_gradients(partial(ew.attention, *rows, graph), rows)
        time = harness.race({"ours": step}, 1).milliseconds("ours")
        harness.row(
            f"{tokens:,}", f"{graph.num_edges:,}", time, f"{harness.peak_bytes(step) / 1e6:.0f}"
        )


def copy_weights(theirs: nn.TransformerEncoderLayer, ours: ew.nn.TransformerBlock) -> None:
    attention, fused = ours.attention, theirs.self_attn
    parts = zip(fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True)
    for layer, (weight, bias) in zip(
        (attention.query, attention.key, attention.value), parts, strict=True
    ):
        layer.load_state_dict({"weight": weight, "bias": bias})
    for layer, source in [
        (attention.output, fused.out_proj),
        (ours.mlp.expand, theirs.linear1),
        (ours.mlp.contract, theirs.linear2),
        (ours.attention_norm, theirs.norm1),
        (ours.mlp_norm, theirs.norm2),
    ]:
        layer.load_state_dict(source.state_dict())


def transformer(rounds: int) -> None:
    harness.header("Batch × tokens", "Width, heads", "Mode", "PyTorch, ms", "Speed-up")
    for batch, tokens, width, heads in [
        (1, 32, 64, 4),
        (32, 32, 64, 4),
        (16, 128, 64, 4),
        (4, 512, 256, 8),
    ]:
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
        models = {
            "ours": ew.nn.Transformer(width, heads, 2, norm="post", activation="relu"),
            "peer": nn.TransformerEncoder(layer, 2),
        }
        for block in models["ours"].blocks:
            copy_weights(layer, block)
        x = torch.randn(batch, tokens, width, requires_grad=True)
        for mode in ("training", "inference"):
            steps = {}
            for name, model in models.items():
                call = partial(model.train(mode == "training"), x)
                training = harness.with_gradients(call, [x, *model.parameters()])
                steps[name] = training if mode == "training" else torch.inference_mode()(call)
            harness.check(steps["ours"]()[0], steps["peer"]()[0])
            race = harness.race(steps, rounds)
            shape = f"{batch} × {tokens}", f"{width}, {heads}", mode
            harness.row(*shape, race.milliseconds("peer"), race.summary("ours", "peer"))


def main() -> None:
    parser = harness.parser(__doc__)
    parts = ["operator", "windows", "transformer"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    harness.describe_machine()
    torch.manual_seed(0)
    if "operator" in options.parts:
        operator(options.rounds)
    if "windows" in options.parts:
        windows()
    if "transformer" in options.parts:
        transformer(options.rounds)


if __name__ == "__main__":
    main()
