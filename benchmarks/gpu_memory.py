"""Time the relational memory on a GPU, forward plus backward, against a PyTorch cell in a loop.

The cell runs eager, compiled, and compiled with CUDA graphs. All results are checked first.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import edgewise as ew
from benchmarks import harness
from benchmarks.memory import FEATURES, Case, Cell, step_by_step

COMPILE_MODES = {"compiled": "default", "reduce-overhead": "reduce-overhead"}
WARMUP_CALLS = 3
"""With CUDA graphs, the first call runs eagerly, the second records and the third replays."""
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2
"""Relative to the norm. Rounding switches a few ReLUs on or off, which changes the gradients."""


def build_step(core: ew.nn.RelationalMemory, x: Tensor, memory: Tensor) -> harness.Step:
    return harness.with_gradients(lambda: core(x, memory)[0], [memory, *core.parameters()])


def unroll_cell(cell: Callable[..., Tensor], x: Tensor, memory: Tensor) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    return step_by_step(cell, x, memory)


def check_results(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Exit unless the outputs, which come first, and the gradients are within their tolerances."""
    with torch.no_grad():
        errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    output_error, gradient_error = errors[0].item(), torch.stack(errors[1:]).max().item()
    print(f"{name}: outputs {output_error:.1e}, gradients {gradient_error:.1e}", flush=True)
    if not (output_error <= OUTPUT_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE):
        sys.exit(f"{name} differs from the float64 plain step, so nothing was timed.")


def compare_with_baselines(case: Case, device: str, modes: Sequence[str], rounds: int) -> None:
    torch.manual_seed(0)
    core = case.core().to(device)
    cell, x = Cell(core).to(device), torch.randn(case.batch, case.steps, FEATURES, device=device)
    memory = core.initial_memory(case.batch).requires_grad_()
    with ew.backend("reference"):
        exact_memory = memory.detach().double().requires_grad_()
        expected = build_step(copy.deepcopy(core).double(), x.double(), exact_memory)()
    expected = [part.detach() for part in expected]

    print("Relative errors against the float64 plain step:")
    steps = {"ours": build_step(core, x, memory)}
    check_results("ours", steps["ours"](), expected)
    baselines = {"eager": cell} | {
        name: torch.compile(cell, mode=COMPILE_MODES[name], dynamic=False) for name in modes
    }
    for name, baseline in baselines.items():
        unroll = partial(unroll_cell, baseline, x, memory)
        steps[name] = harness.with_gradients(unroll, [memory, *cell.parameters()])
        for _ in range(WARMUP_CALLS - 1):
            steps[name]()
        # The cell's parameters have another order and layout, so only the memory's is compared.
        check_results(name, steps[name]()[:2], expected[:2])

    result = harness.race(steps, rounds)
    harness.header(str(case), "Milliseconds", "Our speed-up")
    for name in steps:
        speedup = result.summary("ours", name) if name in baselines else "–"
        harness.row(name, result.milliseconds(name), speedup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"slots": 4, "width": 64, "heads": 4, "batch": 32, "steps": 100}
    for name, default in (sizes | {"rounds": 9}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--compile", nargs="*", choices=COMPILE_MODES, default=list(COMPILE_MODES))
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU on this machine.")
    if options.width % options.heads:
        parser.error(f"--width {options.width} must be a multiple of --heads {options.heads}")
    device_name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{device_name}; torch {torch.__version__}")
    case = Case(**{name: getattr(options, name) for name in sizes}, training=True)
    compare_with_baselines(case, options.device, options.compile, options.rounds)


if __name__ == "__main__":
    main()
