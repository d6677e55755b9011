"""Imports run downward only, the core needs few libraries, and private APIs stay in one module."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch

import edgewise

PACKAGE = Path(edgewise.__file__).parent
LEVELS = [
    ["jit", "timing", "torch_compat"],
    ["graph"],
    ["ops"],
    ["nn"],
    ["pyg"],
    ["data"],
    ["training"],
    ["report"],
    ["tasks"],
    ["bench"],
    ["cli"],
]
CORE_LIBRARIES = {"torch", "numpy", "scipy", "numba", "llvmlite", "jaxtyping", "edgewise"}
OPTIONAL = {"ops": {"triton"}, "pyg": {"torch_geometric"}}


def imported_by(name):
    for file in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("height", range(len(LEVELS)))
def test_imports_run_downward(height):
    allowed = {name for level in LEVELS[: height + 1] for name in level}
    for name in LEVELS[height]:
        assert {path[1] for path in imported_by(name) if path[0] == "edgewise"} <= allowed


@pytest.mark.parametrize("name", ["torch_compat", "graph", "ops", "nn", "pyg"])
def test_the_core_needs_few_libraries(name):
    libraries = {path[0] for path in imported_by(name)} - sys.stdlib_module_names
    assert libraries <= CORE_LIBRARIES | OPTIONAL.get(name, set())


PRIVATE_NAME = re.compile(r"_(?!_)\w+")
PRIVATE_TORCH_ATTRIBUTES = {
    name
    for instance in (torch.empty(0), torch.nn.Module())
    for name in dir(instance)
    if PRIVATE_NAME.fullmatch(name)
}


def find_private_torch_access(source):
    """Return the expressions in `source` that use PyTorch's private API."""
    nodes = list(ast.walk(ast.parse(source)))
    torch_aliases, violations = set(), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                path = prefix + alias.name.split(".")
                if path[0] == "torch":
                    torch_aliases.add(alias.asname or path[len(prefix)])
                    if any(map(PRIVATE_NAME.fullmatch, path)):
                        violations.append(".".join(path))
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[owner, argument, *_]):
                name = ast.unparse(argument).removeprefix("f").strip("'")
            case ast.Call(func=ast.Name("super"), args=[owner, _]):
                name = "_base_class"
            case _:
                continue
        is_torch = ast.unparse(owner).split(".")[0] in torch_aliases
        if (
            (is_torch and PRIVATE_NAME.match(name))
            or name in PRIVATE_TORCH_ATTRIBUTES
            or name.startswith("_saved_")
        ):
            violations.append(ast.unparse(node))
    return violations


def test_only_torch_compat_uses_private_torch_api():
    violations = {
        str(file.relative_to(PACKAGE)): expressions
        for file in PACKAGE.rglob("*.py")
        if (expressions := find_private_torch_access(file.read_text()))
    }
    assert list(violations) == ["torch_compat.py"], violations


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "import torch; torch.ops.aten._flash_attention_forward",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "import torch; getattr(torch.ops.mkldnn, f'_is_{name}_supported')",
        "import torch; super(torch.autograd.Function, function).apply",
        "bias._version",
        "self._forward_hooks",
        "node._saved_query",
    ],
)
def test_private_torch_access_is_detected(source):
    assert find_private_torch_access(source)
