"""Check edgewise as if PyTorch had renamed private names. `test_torch_compat.py` runs this script.

Each argument is a comma-separated list of keys of `torch_compat.PRIVATE_NAMES`, and gets a forked
process. The names are hidden only while `torch_compat` is imported, because PyTorch's own callers
would follow a rename. The script prints a JSON object: a traceback or null for each argument.
"""

import ctypes
import json
import multiprocessing
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest import mock

import numba
import pytest
import torch
import torch._dynamo
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import edgewise as ew


class HidingProxy:
    """Forwards attribute access to `target`, except for the dotted `paths`."""

    def __init__(self, target, paths):
        self.target, self.paths = target, paths

    def __getattr__(self, name):
        if name in self.paths:
            raise AttributeError(name)
        value = getattr(self.target, name)
        nested = [path.partition(".")[2] for path in self.paths if path.startswith(f"{name}.")]
        return HidingProxy(value, nested) if nested else value

    def __call__(self, *arguments):
        return self.target(*arguments)


@contextmanager
def hide_names(paths):
    """Use a proxy for `torch`, since attributes of extension types cannot be deleted."""
    module = HidingProxy(torch.nn.Module(), [path.removeprefix("nn.Module().") for path in paths])
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(sys.modules, torch=HidingProxy(torch, paths)))
        stack.enter_context(mock.patch.object(torch.nn, "Module", lambda: module))
        if "torch_parallel_for" in paths:
            stack.enter_context(mock.patch.object(ctypes, "CDLL", lambda path: object()))
        yield


def import_without(paths):
    with hide_names(paths):
        compat = import_module("edgewise.torch_compat")
    compat.torch = torch
    sys.modules[compat.__name__] = compat  # `patch.dict` has removed it


def compute_with_gradient(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out.sin().sum(), x)


def assert_matches_reference(function, x):
    actual = function(x)
    with ew.backend("reference"):
        assert_close(actual, function(x))


def check_operators():
    x = torch.randn(40, 3, 5, dtype=torch.float64)
    for graph in ew.Graph.from_edges(torch.randint(40, (2, 90)), 40), ew.Graph.complete([30, 10]):

        def attend(x, graph=graph):
            return ew.attention(x, x, x, graph)

        def compute_tangent(x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x))).tangent

        # Tracers and transforms come first: what they cache in the graph must not break the rest.
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            assert attend(mode.from_tensor(x)).shape == x.shape
        assert_matches_reference(torch.func.grad(lambda x: attend(x).sin().sum()), x)
        assert_matches_reference(torch.func.vmap(attend), torch.stack([x, -x]))
        assert_matches_reference(compute_tangent, x)
        assert_matches_reference(
            lambda x: jacobian(lambda x: attend(x)[0, 0], x, vectorize=True), x
        )
        assert_matches_reference(lambda x: compute_with_gradient(attend, x), x)
        assert_close(
            compute_with_gradient(lambda x: checkpoint(attend, x, use_reentrant=False), x),
            compute_with_gradient(attend, x),
        )
        assert_close(make_fx(lambda x: attend(x))(x)(-x), attend(-x))


def check_dense_attention():
    graph = ew.Graph.complete(6)
    x, bias = torch.randn(6, 3, 5, dtype=torch.float64), torch.randn(36, 3, dtype=torch.float64)
    with ew.backend("dense"):
        out = ew.attention(*[x.bfloat16()] * 3, graph)
    with ew.backend("reference"):
        assert_close(out, ew.attention(*[x.bfloat16()] * 3, graph), rtol=0.02, atol=0.02)
    x.requires_grad_()
    with ew.backend("dense"):
        out = ew.attention(x, x, x, graph, bias=bias)
    (actual,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with ew.backend("reference"):
        expected = torch.autograd.grad(ew.attention(x, x, x, graph, bias=bias).sum(), x)[0]
    assert_close(actual, expected)
    bias += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def check_hooks_and_checkpointing():
    graph, x = ew.Graph.complete([200, 100]), torch.randn(300, 8, requires_grad=True)
    layer, state, calls = ew.nn.GraphMemory(8, mem_slots=2), ew.nn.MemoryState(), []
    for module in layer.reader.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, *_: calls.append(module))
    with ew.backend("reference"), ew.nn.record_attention(layer) as records:
        out = checkpoint(layer, x, graph, memory=state, use_reentrant=False)
    assert set(records) == {"core", "reader"}
    assert set(calls) == {m for m in layer.reader.modules() if isinstance(m, torch.nn.Linear)}
    with pytest.raises(RuntimeError, match="MemoryState"):
        out.sum().backward()


def check_compilation():
    graph, x = ew.Graph.from_edges(torch.randint(7, (2, 20)), 7), torch.randn(7, 3, 5).double()
    memory = ew.nn.RelationalMemory(5, 2, 4, 1).double()

    def call(x, lengths):
        return memory(ew.attention(x, x, x, graph)[:, :1], lengths=lengths)[1]

    compiled = torch.compile(call, fullgraph=True, backend="eager")
    lengths = torch.ones(7, dtype=torch.int64)
    actual = compute_with_gradient(lambda x: compiled(x, lengths), x)
    with ew.backend("reference"):
        assert_close(actual, compute_with_gradient(lambda x: call(x, lengths), x))
    with pytest.raises(RuntimeError, match=r"outside the valid range|lengths must"):
        compiled(x.clone().requires_grad_(), lengths + 1)


def check_without(argument):
    paths = argument.split(",")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import_without(paths)
            check_operators()
            check_dense_attention()
            check_hooks_and_checkpointing()
            if len(paths) > 1:
                check_compilation()
        (message,) = (str(w.message) for w in caught if "edgewise" in str(w.message))
        assert all(path in message for path in paths), message
    except BaseException:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    numba.njit(lambda: 0)()  # initialise Numba once, before forking
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map_async(check_without, sys.argv[1:], chunksize=1).get(timeout=600)
    print(json.dumps(dict(zip(sys.argv[1:], results, strict=True))))
