import gc
import os
from importlib.util import find_spec

import pytest
from cases import DEVICE

gc.set_threshold(50_000)  # importing and compiling make many objects, and little garbage

# `make test-pyg` names this directory explicitly, so there a missing PyG is an error.
collect_ignore = [] if find_spec("torch_geometric") else ["pyg"]

if DEVICE == "cpu":
    # Triton reads this on import, which PyG or the compiler may trigger in any test module.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or training would choose a GPU, and interpret on it
else:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic mode asks for this


def needs_missing_gpu(item):
    return DEVICE == "cpu" and item.get_closest_marker("gpu") is not None


def pytest_collection_modifyitems(items):
    for item in filter(needs_missing_gpu, items):
        item.add_marker(pytest.mark.skip(reason="needs a GPU; set EDGEWISE_TEST_DEVICE=cuda"))


def fail_skip_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Unexpected skip in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if needs_missing_gpu(item) else fail_skip_in_ci(report)


@pytest.fixture
def on_few_rows(monkeypatch):
    """Give small linear maps to the kernels that otherwise wait for large ones."""
    from edgewise.ops import linear

    for name in ("MIN_ROWS", "MIN_PRODUCTS", "MIN_OUTPUTS"):
        monkeypatch.setattr(linear, name, 0)
    monkeypatch.setattr(linear, "_WIDE_VECTORS", True)
