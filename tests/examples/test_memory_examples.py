import importlib
import math
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import edgewise as ew

with patch.object(sys, "path", [str(Path(__file__).parents[2] / "examples"), *sys.path]):
    comparison, nth_farthest, copy_and_reverse, characters = map(
        importlib.import_module, ["comparison", "nth_farthest", "copy_and_reverse", "characters"]
    )

TEXT = "Größe, naïve — 図 and plain words.\n" * 12
TINY = ["--steps=3", "--batch=2", "--seeds=2", "--slots=2", "--heads=2", "--head-size=4"]


@pytest.fixture(autouse=True)
def no_compiling():
    with ew.backend("reference"):
        yield


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def seeded():
    return torch.Generator().manual_seed(0)


def questions(x, dimensions):
    """The vectors, then the labels, n and m of every step."""
    codes = x[..., dimensions:].unflatten(2, (3, -1))
    assert (codes.sum(3) == 1).all()
    return x[..., :dimensions], *codes.argmax(3).unbind(2)


@pytest.mark.parametrize(("farthest_only", "asked"), [(False, [0, 1, 2, 3, 4]), (True, [0])])
def test_nth_farthest_agrees_with_brute_force(farthest_only, asked):
    x, answers = nth_farthest.draw(200, 5, 3, seeded(), farthest_only=farthest_only)
    assert questions(x, 3)[2].unique().tolist() == asked
    assert x.shape == (200, 5, 3 + 3 * 5)
    assert x[..., :3].var() == pytest.approx(1, abs=0.05) and x.abs().max() <= 3**0.5
    rows = (part.tolist() for part in (*questions(x, 3), answers))
    for points, labels, n, m, answer in zip(*rows, strict=True):
        assert sorted(labels) == [0, 1, 2, 3, 4] and len(set(n)) == len(set(m)) == 1
        point = dict(zip(labels, points, strict=True))
        distance = {label: math.dist(point[label], point[m[0]]) for label in labels}
        assert sum(other > distance[answer] for other in distance.values()) == n[0]


@pytest.mark.parametrize("vectors", [3, 5, 8])
def test_no_rule_that_ignores_the_vectors_beats_the_line(vectors):
    x, answers = nth_farthest.draw(40_000, vectors, 2, seeded())
    _, labels, n, m = questions(x, 2)
    n, m, line = n[:, 0], m[:, 0], nth_farthest.score_without_distances(vectors)
    rule = torch.where(n == vectors - 1, m, (m + 1) % vectors)
    assert (rule == answers).float().mean() == pytest.approx(line, abs=0.01)
    # Nor does the order of arrival help: take the commonest place for each n and place of m.
    place_of_m, place = ((labels == label[:, None]).int().argmax(1) for label in (m, answers))
    counts = torch.bincount((n * vectors + place_of_m) * vectors + place, minlength=vectors**3)
    assert counts.view(-1, vectors).amax(1).sum() / len(x) == pytest.approx(line, abs=0.025)


def test_the_paper_flag_sets_sizes_that_other_flags_override():
    options = nth_farthest.parse(["--batch=7", "--paper"])
    assert (options.vectors, options.dimensions, options.batch) == (8, 16, 7)
    assert options.slots * options.heads * options.head_size == 2048


@pytest.mark.parametrize("reverse", [False, True])
def test_a_sequence_is_followed_by_blanks_and_asked_back(reverse):
    x, answers = copy_and_reverse.draw(7, 3, 5, reverse, seeded())
    assert x.shape == (7, 6, 6) and (x.sum(2) == 1).all()
    for (a, b, c, *blanks), answer in zip(x.argmax(2).tolist(), answers.tolist(), strict=True):
        assert blanks == [5, 5, 5] and 5 not in answer
        assert answer == ([c, b, a] if reverse else [a, b, c])


@pytest.mark.parametrize(("goal", "size"), [(2, 1), (34, 3), (36, 4), (1000, 100)])
def test_the_matching_size_is_the_nearest(goal, size):
    to = nn.Linear(goal, 1, bias=False)
    assert comparison.matching_size(partial(nn.Linear, 9), to) == size


def test_language_models_have_the_same_size(text_file):
    options, _ = characters.parse([str(text_file), "--context=8"])
    sizes = [
        comparison.parameters(build()) for build in characters.models_for(83, options).values()
    ]
    assert len(sizes) == 3 and max(sizes) < 1.01 * min(sizes)


def test_models_meet_the_same_batches_and_stop_at_the_goal():
    seen = []

    def draw(random):
        seen.append(torch.randn(16, 2, generator=random))
        return seen[-1], seen[-1].argmax(1)

    task = comparison.Task(draw, *comparison.held_out_accuracy(draw, (1, 1)), "accuracy", goal=0.9)
    run = comparison.train(lambda: nn.Linear(2, 2), task, rate=0.3, steps=200, seed=0)
    assert run.curve[-1].step < 200
    assert [point.score >= 0.9 for point in run.curve] == [False] * (len(run.curve) - 1) + [True]
    first, seen[:] = torch.stack(seen), []
    assert not (first[:-1] == first[-1]).any(), "the test batch was used before"
    comparison.train(lambda: ew.nn.MLP(2, 5, 2), task, rate=0.3, steps=200, seed=0)
    assert torch.equal(torch.stack(seen[:11]), first[:11])


def test_the_lead_in_comes_first():
    seen = []

    def draw(name, random):
        seen.append(name)
        return torch.ones(1, 2), torch.tensor([0])

    hard, easy, score = partial(draw, "hard"), partial(draw, "easy"), lambda model: 0.0
    task = comparison.Task(hard, score, score, "accuracy", lead_in=[easy] * 2)
    comparison.train(lambda: nn.Linear(2, 2), task, rate=0.1, steps=5, seed=0)
    assert seen[-5:] == ["easy", "easy", "hard", "hard", "hard"]


def test_held_out_text_is_never_trained_on_and_is_scored_once():
    training, validation, test = characters.split(torch.arange(200), context=3)
    assert training.unique().tolist() == list(range(180))
    assert validation.tolist() == [[180, 181, 182, 183], [183, 184, 185, 186], [186, 187, 188, 189]]
    assert test[:, 1:].flatten().tolist() == list(range(191, 200))
    inputs, targets = characters.draw(training, 5, seeded())
    assert torch.equal(inputs + 1, targets)


def test_even_odds_on_eight_characters_cost_three_bits():
    windows = torch.randint(8, (73, 5), generator=seeded())
    bits = characters.bits_per_character(windows, lambda text: torch.zeros(*text.shape, 8))
    assert bits == pytest.approx(3)


@pytest.mark.parametrize("name", [comparison.MEMORY, comparison.LSTM, comparison.TRANSFORMER])
def test_sampling_step_by_step_agrees_with_reading_the_whole_text(name, text_file):
    torch.manual_seed(0)
    options, _ = characters.parse([str(text_file), "--context=5", *TINY])
    model, prompt = characters.models_for(11, options)[name]().double(), [3, 1, 4]
    logits = []
    model.head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    written = model.sample(torch.tensor(prompt), 17, temperature=1.0)
    stepwise = torch.stack(logits)
    torch.testing.assert_close(stepwise, model(torch.tensor([prompt + written]))[0, 2:-1])
    assert written != stepwise.argmax(1).tolist()
    assert model.sample(torch.tensor(prompt), 1, temperature=1e-9) == [stepwise[0].argmax()]


@pytest.mark.parametrize(
    ("example", "arguments", "rows", "expected"),
    [
        (nth_farthest, ["--vectors=3", "--lead-in=1"], 2, "no distances scores 0.667"),
        (copy_and_reverse, ["--length=2", "--symbols=3"], 4, "Reverse 2 symbols"),
        (characters, ["text.txt", "--context=5", "--sample=4", "--prompt=図"], 3, "LSTM\n図"),
    ],
)
def test_a_short_run_reports_and_plots(
    example, arguments, rows, expected, text_file, monkeypatch, capsys
):
    monkeypatch.chdir(text_file.parent)
    example.main([*arguments, *TINY])
    out, progress = capsys.readouterr()
    assert out.count("| 3 / 3 |") == rows and expected in out and "| nan" not in out
    assert "LSTM, seed 1" in progress and "step 3" in progress
    assert Path(f"{example.__name__}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (nth_farthest, ["--vectors=2"], "--vectors must be at least 3"),
        (nth_farthest, ["--steps=9"], "--lead-in must be at least 0 and below --steps"),
        (nth_farthest, ["--steps=0"], "--steps: expected a whole number"),
        (nth_farthest, ["--rates", "nan", "1"], "--rates: expected a number above 0"),
        (copy_and_reverse, ["--symbols=1"], "--symbols must be at least 2"),
        (copy_and_reverse, ["--plot=nowhere/plot.png"], "a folder that exists"),
        (characters, ["missing.txt"], "cannot read missing.txt"),
        (characters, ["latin.txt"], "latin.txt is not UTF-8 text"),
        (characters, ["text.txt"], "takes at least 1,300"),
        (characters, ["text.txt", "--context=5", "--prompt=Zoo"], "lacks: ['Z']"),
    ],
)
def test_bad_input_gets_a_message(example, arguments, message, text_file, monkeypatch, capsys):
    monkeypatch.chdir(text_file.parent)
    Path("latin.txt").write_bytes("Größe".encode("latin-1"))
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert message in capsys.readouterr().err
