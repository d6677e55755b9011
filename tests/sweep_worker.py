"""The subprocess of `sweep_kernels.py`. It prints `[cpu_seconds, error]` as JSON for each case."""

import faulthandler
import json
import sys
import time
import traceback
from functools import partial
from unittest import mock

import torch

import edgewise as ew
from edgewise.ops import aggregate_rectified, feature_dropout, linear
from edgewise.ops.numba import launch

# Sort edges in plain Python, since this CPU may be unable to run code compiled for the target.
with mock.patch("edgewise.graph.sorting.kernel", lambda function, *_: function):
    from cases import (
        assert_matches_reference,
        attention_inputs,
        attention_on,
        drawn,
        edges,
        with_gradients,
    )

    # Node 0 has more edges than one tile holds, in both directions. Node 10 has none.
    GRAPH = edges(
        [[n % 10, 0] for n in range(71)] + [[0, n % 10] for n in range(71)] + [[3, 5], [7, 5]], 11
    )

CASE_TIMEOUT_SECONDS = 900


def draw_inputs(**shapes):
    return {
        name: drawn(torch.randn, shape, dtype=torch.float64, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def build_attention_calls(width, heads, value_width, extras, dropout):
    """A `value_width` of None selects `attention_weights` and `softmax`."""
    inputs = attention_inputs(GRAPH, extras, heads, width, value_width or 0)
    if value_width is not None:
        yield attention_on(GRAPH, dropout=dropout), inputs
        return
    inputs = {name: x for name, x in inputs.items() if name not in ("value", "edge_value")}
    yield attention_on(GRAPH, ew.attention_weights), inputs
    yield partial(ew.softmax, graph=GRAPH), draw_inputs(scores=(GRAPH.num_edges, heads))


def build_aggregation_calls(width, reduce):
    per_node, per_edge = (GRAPH.num_sources, width), (GRAPH.num_edges, width)
    calls = [
        (ew.aggregate, draw_inputs(x=per_node)),
        (ew.aggregate, draw_inputs(x=per_node, weight=(GRAPH.num_edges,))),
        (ew.reduce_edges, draw_inputs(messages=per_edge)),
    ]
    if reduce in ("sum", "mean"):
        calls.append((aggregate_rectified, draw_inputs(x=per_node, edge_features=per_edge)))
    for operator, inputs in calls:
        # Products of quarters are exact, so extremes tie in the same way in every dtype.
        quarters = {name: (4 * x).round() / 4 for name, x in inputs.items()}
        yield partial(operator, graph=GRAPH, reduce=reduce), quarters


def build_linear_calls(width, output_width):
    for shape in (output_width,), (71, output_width):
        yield linear.linear, draw_inputs(x=(71, width), weight=(output_width, width), addend=shape)


def build_dropout_calls(width):
    yield partial(feature_dropout.drop, rate=0.3), draw_inputs(x=(7, width))


def build_memory_calls(width, heads, **options):
    torch.manual_seed(0)
    module = ew.nn.RelationalMemory(5, 3, width, heads, num_blocks=2, **options)
    parameters = {name: x + 0.1 * torch.randn_like(x) for name, x in module.state_dict().items()}

    def call(x, memory, **parameters):
        return torch.func.functional_call(module, parameters, (x, memory))[0]

    yield call, draw_inputs(x=(3, 2, 5), memory=(3, 3, heads * width)) | parameters


CALL_BUILDERS = {
    "attention": build_attention_calls,
    "aggregation": build_aggregation_calls,
    "linear": build_linear_calls,
    "dropout": build_dropout_calls,
    "memory": build_memory_calls,
}


def check_case(launched, execute, operator, dtype, **options):
    check = assert_matches_reference if execute else with_gradients
    for function, inputs in CALL_BUILDERS[operator](**options):
        launched.clear()
        check(function, inputs, getattr(torch, dtype), "numba")
        assert launched, "the call launched no kernel"
        for compiled in launched:
            assert "<1 x " not in compiled.inspect_llvm(), f"{compiled} has a one-lane vector"


def configure_kernels(execute, torch_capability):
    """Send every call to the kernels. Return the set that collects the launched functions."""
    linear.MIN_ROWS = linear.MIN_PRODUCTS = linear.MIN_OUTPUTS = feature_dropout.MIN_NUMBERS = 0
    linear._WIDE_VECTORS = True
    if torch_capability is not None:  # read when the matrix product kernels are imported
        torch.backends.cpu.get_cpu_capability = lambda: torch_capability
    if not execute:
        mock.patch.object(launch, "parallel_for", return_value=0).start()
    launched, original = set(), launch.Kernel.__call__

    def record_launch(kernel, layout, *arguments):
        original(kernel, layout, *arguments)
        launched.add(kernel.compiled[layout])

    launch.Kernel.__call__ = record_launch
    return launched


def main(cases, execute, deadline, torch_capability=None):
    launched = configure_kernels(execute, torch_capability)
    torch.use_deterministic_algorithms(True)  # fills new buffers with NaN
    for case in cases:
        if time.time() >= deadline:
            break
        faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
        start, error = time.process_time(), ""
        try:
            check_case(launched, execute, **case)
        except Exception:
            error = traceback.format_exc(limit=-2)
        print(json.dumps([round(time.process_time() - start, 1), error]), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
