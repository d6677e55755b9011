import re
import sys

import pytest
import torch

import edgewise as ew
from examples import gpt2

transformers = pytest.importorskip("transformers", reason="needs the examples extra")
# The Rust extension of `kernels`, which transformers imports, triggers this on Python 3.15.
pytestmark = pytest.mark.filterwarnings("ignore:type .* has multiple Py_tp_:DeprecationWarning")


def tiny(**options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=31, n_positions=19, n_embd=16, n_head=2, n_layer=3, bos_token_id=0,
        eos_token_id=0, **options,
    )  # fmt: skip
    original = transformers.GPT2LMHeadModel(config).double().eval()
    for parameter in original.parameters():  # or every bias is zero and every norm alike
        torch.nn.init.normal_(parameter, std=0.5)
    return original


@pytest.mark.parametrize(
    "options",
    [{}, {"n_inner": 23, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}],
)
def test_logits_match_densely_and_along_edges(options):
    original = tiny(**options)
    errors = gpt2.logit_errors(gpt2.GPT2(original), original, torch.randint(31, (13,)))
    assert set(errors) == {"dense", "edge list"}
    assert max(errors.values()) < 1e-12


def test_cached_generation_equals_recomputing_and_stops_at_the_last_position():
    original, prompt = tiny(), [5, 3, 11]
    model = gpt2.GPT2(original)
    tokens = torch.tensor(prompt + list(gpt2.generate(model, torch.tensor(prompt))))
    assert len(tokens) == 20
    assert torch.equal(original(tokens[None, :-1]).logits[0, 2:].argmax(1), tokens[3:])
    cache = ew.nn.KeyValueCache()
    model(tokens[:6], ew.Graph.complete(6, causal=True), cache)
    step = model(tokens[6:7], ew.Graph.complete(1, source_sizes=7, causal=True), cache)
    torch.testing.assert_close(step[0], original(tokens[None, :7]).logits[0, -1])


def test_another_architecture_is_refused():
    with pytest.raises(ValueError, match="architecture"):
        gpt2.GPT2(tiny(scale_attn_by_inverse_layer_idx=True))


def test_pretrained_model_matches_and_continues_a_prompt(monkeypatch, capsys):
    """Downloads distilgpt2 on the first run."""
    name, prompt = "distilbert/distilgpt2", "Once upon a time"
    try:
        original = transformers.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = tokenizer.decode(original.generate(**inputs, max_new_tokens=8, do_sample=False)[0])
    monkeypatch.setattr(sys, "argv", ["gpt2.py", prompt, "--tokens", "8", "--temperature", "0"])
    gpt2.main()
    output = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"Relative error .*: (\S+)", output)]
    assert len(errors) == 2 and max(errors) < 1e-5
    assert output.endswith(f"\n{expected}\n")
