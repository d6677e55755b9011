"""GPT-2 in edgewise's blocks: the same logits densely and along an edge list, and generated text.

Needs the `examples` extra. Run `python examples/gpt2.py "Once upon a time"`.
"""

import argparse
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor, nn

import edgewise as ew

ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}


class GPT2(nn.Module):
    """A copy of a `transformers.GPT2LMHeadModel` that runs on packed tokens and any graph."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        config, width = original.config, original.config.hidden_size
        if (
            config.model_type != "gpt2"
            or config.activation_function not in ACTIVATIONS
            or config.scale_attn_by_inverse_layer_idx
        ):
            raise ValueError(f"{config.name_or_path!r} does not have GPT-2's architecture")
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.places = ew.nn.LearnedEncoding(config.n_positions, width)
        self.transformer = ew.nn.Transformer(
            width,
            config.n_head,
            config.n_layer,
            activation=ACTIVATIONS[config.activation_function],
            hidden=config.n_inner,
            scale=None if config.scale_attn_weights else 1.0,
        )
        self.head = nn.Linear(width, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.head.weight = self.tokens.weight
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = config.layer_norm_epsilon
        self.to(original.dtype).eval().load_state_dict(our_weights(original))

    def forward(
        self, tokens: Tensor, graph: ew.Graph, cache: ew.nn.KeyValueCache | None = None
    ) -> Tensor:
        x = self.tokens(tokens) + self.places(ew.nn.positions(graph))
        return self.head(self.transformer(x, graph, cache=cache))


def our_weights(original: Any) -> dict[str, Tensor]:
    body = original.transformer
    weights = {
        "tokens.weight": body.wte.weight,
        "places.weight": body.wpe.weight,
        "head.weight": original.lm_head.weight,
    }

    def add(name: str, weight: Tensor, bias: Tensor) -> None:
        weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"] = weight, bias

    add("final_norm", body.ln_f.weight, body.ln_f.bias)
    for number, block in enumerate(body.h):
        at = f"blocks.{number}"
        add(f"{at}.attention_norm", block.ln_1.weight, block.ln_1.bias)
        add(f"{at}.mlp_norm", block.ln_2.weight, block.ln_2.bias)
        # GPT-2 keeps its matrices transposed, and queries, keys and values in one.
        joined = block.attn.c_attn
        parts = ("query", "key", "value"), joined.weight.T.chunk(3), joined.bias.chunk(3)
        for name, weight, bias in zip(*parts, strict=True):
            add(f"{at}.attention.{name}", weight, bias)
        add(f"{at}.attention.output", block.attn.c_proj.weight.T, block.attn.c_proj.bias)
        add(f"{at}.mlp.expand", block.mlp.c_fc.weight.T, block.mlp.c_fc.bias)
        add(f"{at}.mlp.contract", block.mlp.c_proj.weight.T, block.mlp.c_proj.bias)
    return weights


@torch.no_grad()
def logit_errors(model: GPT2, original: Any, tokens: Tensor) -> dict[str, float]:
    """The largest difference from the original's logits, relative to the largest logit."""
    count, expected = len(tokens), original(tokens[None]).logits[0]
    with ew.backend("dense"):
        dense = model(tokens, ew.Graph.complete(count, causal=True))
    # An edge from each token to itself and to every later one.
    listed = model(tokens, ew.Graph.from_edges(torch.triu_indices(count, count), count))
    return {
        name: float((logits - expected).abs().max() / expected.abs().max())
        for name, logits in {"dense": dense, "edge list": listed}.items()
    }


@torch.no_grad()
def generate(model: GPT2, prompt: Tensor, temperature: float = 0.0) -> Iterator[int]:
    """Yield tokens until the positions run out. After the prompt, each step computes one token."""
    cache, new, total = ew.nn.KeyValueCache(), prompt, len(prompt)
    while total <= len(model.places.weight):
        graph = ew.Graph.complete(len(new), source_sizes=total, causal=True)
        logits = model(new, graph, cache)[-1]
        if temperature:
            new = torch.multinomial((logits / temperature).softmax(0), 1)
        else:
            new = logits.argmax(0, keepdim=True)
        total += 1
        yield int(new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="A graph is a set of nodes and edges, and")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="hub name or folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 0 or options.temperature < 0:
        parser.error("--tokens and --temperature cannot be negative")
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ModuleNotFoundError:
        parser.error("this example needs transformers: pip install -e '.[examples]'")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        original = AutoModelForCausalLM.from_pretrained(
            options.model, use_safetensors=True, dtype=torch.float32
        )
        model = GPT2(original)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    prompt = torch.tensor(tokenizer.encode(options.prompt))
    if not 0 < len(prompt) <= len(model.places.weight):
        parser.error(f"the prompt must be 1 to {len(model.places.weight)} tokens: {len(prompt)}")

    for name, error in logit_errors(model, original, prompt).items():
        print(f"Relative error of the logits, {name}: {error:.1e}")
        if not error < 1e-4:
            raise SystemExit("The logits do not match.")
    torch.manual_seed(options.seed)
    stream = islice(generate(model, prompt, options.temperature), options.tokens)
    written = list(takewhile(lambda token: token != tokenizer.eos_token_id, stream))
    print(f"\n{options.prompt}{tokenizer.decode(written)}")


if __name__ == "__main__":
    main()
