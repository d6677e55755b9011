"""The operators under compilation, transforms, threads, workers and odd installs."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from cases import GRAPHS, attention_inputs, attention_on, listed, with_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import edgewise as ew
from edgewise.graph import by_source, by_target

EVERYTHING = ("weight", "bias", "edge_key", "edge_value")


def every_operator(graph):
    def call(**x):
        weights = ew.attention_weights(x["query"], x["key"], graph) + ew.softmax(x["bias"], graph)
        pooled = ew.aggregate(x["value"][:, 0], graph, weight=weights[:, 0])
        pooled = pooled + ew.reduce_edges(x["edge_value"][:, 0], graph, reduce="max")
        return attention_on(graph)(**x) + pooled[:, None]

    return call


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("name", "compiler"), [("bipartite", "inductor"), ("window", "aot_eager")])
def test_compiles_as_one_graph(name, compiler):
    call, inputs = every_operator(GRAPHS[name]), attention_inputs(GRAPHS[name], EVERYTHING)
    compiled = torch.compile(call, fullgraph=True, backend=compiler)
    found, expected = (with_gradients(f, inputs, torch.float64, "numba") for f in (compiled, call))
    assert_close(found, expected)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_compiled_code_takes_new_graphs_without_recompiling_each_time(dropout):
    def call(x, graph):
        return ew.attention(x, x, x, graph, dropout=dropout)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for nodes in range(3, 15):  # more than the compiler's limit on recompilations
        for graph in listed(nodes, nodes, 3 * nodes), ew.Graph.complete([nodes, 2, nodes + 1]):
            inputs = {"x": attention_inputs(graph)["query"]}
            found, expected = (
                with_gradients(lambda x, f=f, g=graph: f(x, g), inputs, torch.float64, "numba")
                for f in (compiled, call)
            )
            assert_close(found, expected)


def test_dense_compiles():
    graph = ew.Graph.complete([150, 150, 200], causal=True)
    call, inputs = attention_on(graph), attention_inputs(graph, value_width=5)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_close(*(with_gradients(f, inputs, torch.float64, "dense") for f in (compiled, call)))


def test_registration_agrees_with_the_kernels():
    graph = GRAPHS["bipartite"]
    x = attention_inputs(graph, ["bias"])
    tensors, index = [*x.values(), None, None, None, None], list(by_target(graph))
    torch.library.opcheck(
        torch.ops.edgewise.numba_attention_forward, (tensors, index, graph.num_edges, 0.5, 0.0)
    )
    both = index, list(by_source(graph)), graph.num_edges, "mean", False
    arguments = (
        x["query"][:, 0],
        None,
        [x["key"][:, 0], x["bias"][:, 0], None],
        [True, True, False],
        *both,
    )
    torch.library.opcheck(torch.ops.edgewise.numba_aggregation_backward, arguments)


def test_func_grad_and_vmap():
    graph = ew.Graph.complete([3, 4], window=2)
    call, inputs = every_operator(graph), attention_inputs(graph, EVERYTHING)
    gradient = torch.func.grad(lambda x: call(**x).square().sum())
    batch = {name: torch.stack([x, x.flip(0)]) for name, x in inputs.items()}
    found = gradient(inputs), torch.func.vmap(gradient)(batch)
    with ew.backend("reference"):
        assert_close(found, (gradient(inputs), torch.func.vmap(gradient)(batch)))


def test_transforms_inside_compiled_code():
    graph, gcn = listed(7, 7, 20), ew.nn.GCN(5, 5).double()
    x = attention_inputs(graph)["query"]
    gradient = torch.func.grad(
        lambda x: gcn(ew.attention(x, x, x, graph)[:, 0], graph).square().sum()
    )
    assert_close(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


def test_exporting_keeps_gradients_and_leaves_no_stand_ins_behind():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.graph, self.gcn = listed(7, 7, 20), ew.nn.GCN(6, 6)
            self.transformer = ew.nn.Transformer(6, 2, 1)

        def forward(self, x):
            return self.transformer(self.gcn(x, self.graph)[None])

    model, x = Model(), torch.randn(7, 6, requires_grad=True)
    outputs = torch.export.export(model, (x,)).module()(x), model(x)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in outputs))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales_that_dense_attention_cannot_take(scale):
    graph = ew.Graph.complete(64, causal=True)
    call, inputs = attention_on(graph, score=ew.Dot(scale)), attention_inputs(graph, value_width=5)
    found = call(**inputs)
    with ew.backend("reference"):
        assert_close(found, call(**inputs))


def test_backward_through_vmap_and_forward_mode():
    graph = GRAPHS["window"]
    call, inputs = every_operator(graph), attention_inputs(graph, EVERYTHING)
    batch = {name: torch.stack([x, x.flip(0)]) for name, x in inputs.items()}

    def mapped(**x):
        return torch.func.vmap(lambda x: call(**x))(x)

    found = with_gradients(mapped, batch, torch.float64, "numba")
    assert_close(found, with_gradients(mapped, batch, torch.float64, "reference"))
    ahead = call(**{name: x * (1 + 1e-7) for name, x in inputs.items()})
    with torch.no_grad():
        out, tangent = torch.func.jvp(lambda x: call(**x), (inputs,), (inputs,))
    assert_close(tangent, (ahead - out) / 1e-7, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["numba", "dense"])
def test_func_grad_of_grad(backend):
    graph = ew.Graph.complete(5, causal=True)
    inner = torch.func.grad(lambda x: ew.attention(x, x, x, graph).square().sum())
    outer, x = torch.func.grad(lambda x: inner(x).square().sum()), attention_inputs(graph)["query"]
    with ew.backend(backend):
        found = outer(x)
    with ew.backend("reference"):
        assert_close(found, outer(x))


def test_a_graph_from_inference_mode_can_be_trained_on():
    inputs = attention_inputs(GRAPHS["window"], EVERYTHING)
    with torch.inference_mode():
        call = every_operator(ew.Graph.complete([13, 2], window=3))
        out = call(**inputs)
    for backend in ("numba", "reference"):
        assert_close(with_gradients(call, inputs, torch.float64, backend)["out"], out)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_autocast_mixes_types_and_returns_its_own(backend):
    graph = GRAPHS["hub"]
    inputs = {name: x.float().requires_grad_() for name, x in attention_inputs(graph).items()}
    with torch.autocast("cpu"), ew.backend(backend):
        out = attention_on(graph)(**inputs | {"value": inputs["value"].bfloat16()})
    out.sum().backward()
    assert_close(out, attention_on(graph)(**inputs).bfloat16(), rtol=0.02, atol=0.02)
    assert inputs["value"].grad.dtype == torch.float32


def test_results_repeat_bit_for_bit_at_any_thread_count_and_from_several_threads():
    graph = listed(500, 500, 20_000)
    call, inputs = every_operator(graph), attention_inputs(graph, EVERYTHING)

    def run(_):
        return with_gradients(call, inputs, torch.float32, "numba")

    with threads(1):
        expected = run(None)
    with threads(3), ThreadPoolExecutor(3) as pool:
        for found in [run(None), *pool.map(run, range(3))]:
            assert_close(found, expected, rtol=0, atol=0)
        assert torch.get_num_threads() == 3


def test_backend_is_per_thread():
    graph, x, results = GRAPHS["bipartite"], torch.ones(13, 7), []
    with ew.backend("dense"):
        other = threading.Thread(target=lambda: results.append(ew.aggregate(x, graph)))
        other.start()
        other.join()
        with pytest.raises(ValueError, match="'dense' cannot serve"):
            ew.aggregate(x, graph)
    assert_close(results, [ew.aggregate(x, graph)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_forked_workers():
    def work(seed):
        graph = listed(500, 500, 20_000, seed)
        return graph, attention_on(graph)(**attention_inputs(graph))

    with threads(2):
        expected = work(1)[1]
        loader = torch.utils.data.DataLoader(
            [1, 1],
            None,
            num_workers=1,
            collate_fn=work,
            multiprocessing_context="fork",
            timeout=120,
        )
        for graph, found in loader:
            assert torch.equal(found, expected)
            assert torch.equal(attention_on(graph)(**attention_inputs(graph)), expected)


def test_an_install_with_nowhere_to_cache(tmp_path):
    package = tmp_path / "edgewise"
    shutil.copytree(Path(ew.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Files where the folders would go stop even root from writing there.
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    blocked = str(package / "__pycache__")
    environment = os.environ | {
        "HOME": blocked,
        "XDG_CACHE_HOME": blocked,
        "NUMBA_CACHE_DIR": blocked,
    }
    program = (
        "import torch, edgewise as ew; graph = ew.Graph.from_edges([[0, 1], [0, 0]], 2);"
        "print(ew.__file__, ew.aggregate(torch.ones(2, 1), graph).tolist())"
    )
    run = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.stdout.strip() == f"{package / '__init__.py'} [[2.0], [0.0]]", run.stderr


class Watcher(TorchDispatchMode):
    """Notes the operators that run, and the largest tensor that any returns."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(str(function))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("backend", ["numba", "dense"])
@pytest.mark.parametrize(
    ("options", "calls", "mask_cells"),
    [
        ({"sizes": [300] * 4, "causal": True}, 1, 0),
        ({"sizes": [900, 300, 300]}, 2, 0),
        ({"sizes": 3000, "window": 16}, 47, 0),
        ({"sizes": 2100, "source_sizes": 2101, "causal": True}, 9, 256 * (256 + 2101)),
    ],
)
def test_complete_graphs_take_linear_memory(options, calls, mask_cells, backend):
    graph, dense = ew.Graph.complete(**options), backend == "dense"
    rows = [x.float().requires_grad_() for x in attention_inputs(graph, value_width=5).values()]
    with Watcher() as watcher, ew.backend(backend):
        out = ew.attention(*rows, graph)
        assert sum("scaled_dot_product" in name for name in watcher.names) == calls * dense
        out.sum().backward()
    assert watcher.largest == max(rows[1].numel(), mask_cells * dense)


def test_other_devices_use_the_reference_and_say_so():
    graph = GRAPHS["bipartite"].to("meta")
    with pytest.warns(UserWarning, match="no kernels for meta") as said:
        for _ in range(2):
            assert ew.aggregate(torch.ones(13, 2, device="meta"), graph).shape == (7, 2)
    assert len(said) == 1
