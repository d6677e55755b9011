"""Compile every Triton kernel for one GPU architecture, with no GPU: `compile_triton.py 90`.

The kernels are called as usual, on CPU tensors, but each launch stops once it has compiled.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from edgewise import Additive, Dot, Graph
from edgewise.ops.fused import Kernels
from edgewise.ops.triton import launch

KERNELS = Kernels("triton")
RUN_KERNEL = triton.JITFunction.run


def compile_instead_of_launching(architecture):
    """Return a dictionary that collects the binaries by hash."""
    binaries = {}

    def compile_only(kernel, *arguments, **options):
        binary = RUN_KERNEL(kernel, *arguments, **options | {"warmup": True})
        binaries[binary.hash] = binary

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton caches the target by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    launch.INTERPRETED_ROWS = None
    return binaries


def create_input(dtype, *shape):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def run_backward(out):
    out.backward(torch.zeros_like(out))


def call_attention(graph, dtype, key_width, value_width, *, has_options, heads=4):
    widths = key_width, key_width, value_width
    rows = [create_input(dtype, graph.num_targets, heads, width) for width in widths]
    options = Dot(), None, None, None, 0.0, None
    if has_options:
        options = (
            Additive(create_input(dtype, heads, key_width)),
            create_input(dtype, graph.num_edges, heads),
            *(create_input(dtype, graph.num_edges, heads, width) for width in widths[1:]),
            0.1,
            torch.zeros(2, dtype=torch.int64),
        )
    run_backward(KERNELS.attention(*rows, graph, *options))


def call_every_kernel():
    hubs, complete = Graph.from_edges(torch.randint(3, (2, 1000)), 50), Graph.complete(20)
    call_attention(hubs, torch.float32, 16, 16, has_options=False)
    call_attention(complete, torch.bfloat16, 24, 100, has_options=True)
    run_backward(KERNELS.softmax(create_input(torch.float16, 400, 4), complete))
    x, weight = create_input(torch.float64, 50, 24), create_input(torch.float64, 1000)
    run_backward(KERNELS.aggregate(x, hubs, "max", weight))
    x, term = create_input(torch.float16, 20, 24), create_input(torch.float16, 400, 24)
    run_backward(KERNELS.aggregate_rectified(x, complete, "mean", term))


if __name__ == "__main__":
    binaries = compile_instead_of_launching(int(sys.argv[1]))
    call_every_kernel()
    for binary in binaries.values():
        assert binary.asm["cubin"] and f".target sm_{sys.argv[1]}" in binary.asm["ptx"]
        assert "tt.atomic" not in binary.asm["ttir"]
    fused = {binary.name for binary in binaries.values() if "fma.rn" in binary.asm["ptx"]}
    assert fused >= {"attend", "backward_by_target", "backward_by_source"}
    print(*sorted({binary.name for binary in binaries.values()}))
