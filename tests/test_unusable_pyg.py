"""`from_pyg` where PyG is missing, or fails as 2.8.1 does on torch 2.16 and on Python 3.15."""

import subprocess
import sys

import pytest

PROGRAM = "import torch, edgewise as ew; ew.from_pyg(torch.nn.Identity())"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("import torch; torch.jit.no_such_function", "AttributeError"),
        ("def SimpleConv(type_params): pass", "TypeError"),
    ],
)
def test_one_error_names_the_cause_and_the_working_versions(source, cause, tmp_path):
    (tmp_path / "torch_geometric").mkdir()
    (tmp_path / "torch_geometric/__init__.py").touch()
    (tmp_path / "torch_geometric/nn.py").write_text(source)
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    message = result.stderr.splitlines()[-1]
    assert result.stderr.count("Traceback") == 1
    assert message.startswith("ImportError: from_pyg cannot use PyG")
    assert cause in message and "Python 3.12 to 3.14 and torch 2.11 to 2.15" in message
