"""The pages of the manual, and their code blocks."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def needs_pyg(block):
    return block[1] == "python" and ("torch_geometric" in block[2] or "ew.from_pyg" in block[2])


def run_python_block(block, page, variables):
    padding = "\n" * block.string.count("\n", 0, block.start(2))  # keeps line numbers in errors
    exec(compile(padding + textwrap.dedent(block[2]), page, "exec"), variables)
