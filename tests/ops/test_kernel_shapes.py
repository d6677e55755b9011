"""A seeded sample of `sweep_kernels.py`, which is small because each case compiles for seconds."""

import platform
import random

import pytest
import sweep_kernels
import torch
from cases import GRAPHS, KERNELS, attention_inputs, attention_on
from sweep_kernels import WIDTHS, draw_case, run_cases

import edgewise as ew

SAMPLED_OPERATORS = {"generic": ["attention", "dropout"]}
if platform.machine() in ("x86_64", "AMD64"):
    SAMPLED_OPERATORS["avx512"] = ["attention", "aggregation"]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("heads", "width"), [(1, 6), (1, 10), (1, 14), (1, 34), (1, 70), (17, 10)])
def test_additive_scores_whose_sum_ends_in_two_lanes(heads, width, backend):
    """LLVM aborts on these shapes if the score of one head is a one-lane vector."""
    graph = GRAPHS["bipartite"]
    inputs = attention_inputs(graph, ["weight"], heads, width, width)
    with ew.backend("reference"):
        expected = attention_on(graph)(**inputs)
    with ew.backend(backend):
        actual = attention_on(graph)(**{name: x.float() for name, x in inputs.items()})
    torch.testing.assert_close(actual, expected.float())


@pytest.mark.parametrize("target", SAMPLED_OPERATORS)
def test_sampled_shapes(target):
    generator = random.Random(target)
    cases = [draw_case(x, generator.choice(WIDTHS), generator) for x in SAMPLED_OPERATORS[target]]
    errors = [(result.case, result.error) for result in run_cases(target, cases)]
    assert errors == [(case, "") for case in cases]


def test_the_sweep_reports_an_abort_and_continues(tmp_path, monkeypatch):
    worker = tmp_path / "worker.py"
    worker.write_text(
        "import json, os, sys\n"
        "for case in json.loads(sys.argv[1])['cases']:\n"
        "    if case['width'] == 6:\n"
        "        print('Assertion failed', file=sys.stderr, flush=True)\n"
        "        os._exit(134)\n"
        "    print(json.dumps([0, '']), flush=True)\n"
    )
    monkeypatch.setattr(sweep_kernels, "WORKER_PATH", worker)
    results = list(run_cases("native", [{"width": width} for width in (5, 6, 7)]))
    statuses = [(result.case["width"], result.status) for result in results]
    assert statuses == [(5, "executed"), (6, "failed"), (7, "executed")]
    assert "status 134: Assertion failed" in results[1].error
