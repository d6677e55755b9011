"""In CI, a skip is a failure unless the test is marked `gpu`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parent
MODULES = {
    "test_import.py": "import pytest; pytest.importorskip('no_such_module')",
    "test_items.py": """
import pytest

def test_call(): pytest.skip("no browser")

@pytest.mark.skipif(True, reason="another platform")
def test_setup(): assert False

@pytest.mark.gpu
def test_gpu(): assert False
""",
}


@pytest.mark.parametrize(
    ("ci", "expected"), [("true", "1 failed, 1 skipped, 2 errors"), ("", "4 skipped")]
)
def test_only_gpu_tests_may_skip_in_ci(ci, expected, tmp_path):
    files = MODULES | {
        "conftest.py": (TESTS_DIRECTORY / "conftest.py").read_text(),
        "cases.py": "DEVICE = 'cpu'",
        "pytest.ini": "[pytest]\nmarkers = gpu",
    }
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--color=no", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert re.match(f"{expected} in ", result.stdout.splitlines()[-1]), result.stdout
