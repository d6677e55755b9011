"""Each task trains on a GPU, and its saved model predicts the same on the CPU."""

from pathlib import Path

import pytest
from cases import DEVICE
from polars.testing import assert_frame_equal

import edgewise as ew

pytestmark = pytest.mark.gpu

FIXTURES = Path(__file__).parents[1] / "fixtures"
EDGES = {"edges": FIXTURES / "weighted.csv"}
NODE_OPTIONS = {"target": ["kind", "mass"], **EDGES}
TASKS = {
    "nodes": ("train_nodes", "nodes.csv", NODE_OPTIONS),
    "sampled": ("train_nodes", "nodes.csv", NODE_OPTIONS | {"batches": "sampled"}),
    "gps": ("train_nodes", "nodes.csv", NODE_OPTIONS | {"model": "gps"}),
    "memory": ("train_nodes", "nodes.csv", NODE_OPTIONS | {"model": "memory"}),
    "molecules": ("train_graphs", "molecules.csv", {"target": "weight"}),
    "series": ("train_series", "signal.csv", {"edges": FIXTURES / "roads.csv", "window": 4}),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("task", TASKS)
def test_a_trained_model_predicts_the_same_on_the_cpu(task, precision, tmp_path):
    function, file, options = TASKS[task]
    train = getattr(ew, function)
    model = train(FIXTURES / file, **options, epochs=3, device=DEVICE, precision=precision)
    model.save(tmp_path / "model")
    inputs = EDGES if function == "train_nodes" else {}
    expected = ew.load(tmp_path / "model", device="cpu").predict(FIXTURES / file, **inputs)
    assert_frame_equal(model.predict(FIXTURES / file, **inputs), expected, abs_tol=1e-3)
