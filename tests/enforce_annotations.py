"""A pytest plugin that checks the layers' annotations, including shapes, on every call.

jaxtyping's import hook fails on Python 3.15, so this applies its decorator after importing.
"""

import inspect
import sys
from importlib import import_module

import pytest
import torch
from beartype import beartype
from jaxtyping import TypeCheckError, jaxtyped

import edgewise as ew

MODULES = ["nn.attention", "nn.convolutions", "nn.gat", "nn.gps", "nn.message_passing"]
MODULES += ["nn.pooling", "nn.positions", "nn.transformer", "ops.functions"]


def wrap_functions(namespace, module_names):
    """Wrap the functions and methods in `namespace` that the named modules define."""
    for name, value in list(vars(namespace).items()):
        if inspect.isfunction(value) and value.__module__ in module_names:
            setattr(namespace, name, jaxtyped(typechecker=beartype)(value))
        elif inspect.isclass(value) and value.__module__ == namespace.__name__:
            wrap_functions(value, module_names)


def pytest_sessionstart():
    checked_modules = {import_module(f"edgewise.{name}").__name__ for name in MODULES}
    for name, module in list(sys.modules.items()):
        if name.startswith("edgewise."):  # also where they were imported by name
            wrap_functions(module, checked_modules)
    for function in ew.aggregate, ew.nn.GCN(2, 2):
        with pytest.raises(TypeCheckError):
            function(torch.ones(3, 2, 2), ew.Graph.complete(3))
