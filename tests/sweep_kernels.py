"""Compile the CPU kernels for many shapes and instruction sets, and compare with the reference.

Each target gets a case of each operator at every width from 1 to 160. The head count (1 to 33),
the dtype and the options are drawn from `--seed`. Cases run in subprocesses, so a compiler abort
fails one case and the sweep continues. A target that this CPU cannot run is compiled only.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

WORKER_PATH = Path(__file__).with_name("sweep_worker.py")
WIDTHS = range(1, 161)
MAX_HEADS = 33
MAX_MEMORY_WIDTH = 400
"""Limits heads × width, since the memory's weights are square."""
CASES_PER_PROCESS = 40
"""Compiled code is never freed, so workers are replaced."""
OPERATORS = ["attention", "aggregation", "linear", "dropout", "memory"]
DTYPES = ["float32", "float64", "bfloat16", "float16"]


class Target(NamedTuple):
    cpu_name: str
    features: str
    required_features: tuple[str, ...]
    torch_capability: str


AVX2_FEATURES = "avx2", "fma", "bmi2"
AVX512_FEATURES = "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"
TARGETS = {
    "native": None,
    "avx512": Target("skylake-avx512", "+avx512f", AVX512_FEATURES, "AVX512"),
    # The kernels find "+avx512f" and choose its vector widths; LLVM obeys the later flag.
    "avx512-on-avx2": Target("haswell", "+avx512f,-avx512f", AVX2_FEATURES, "AVX512"),
    "avx2": Target("haswell", "+avx2", AVX2_FEATURES, "AVX2"),
    "generic": Target("generic", "", (), "DEFAULT"),
}


class Result(NamedTuple):
    target: str
    case: dict
    status: str
    """One of "executed", "compiled" and "failed"."""
    cpu_seconds: float = 0.0
    error: str = ""


def draw_case(operator, width, generator):
    """Return the keyword arguments of `sweep_worker.check_case`."""
    choose, case = generator.choice, {"operator": operator, "width": width}
    has_half_types = operator in ("attention", "aggregation")
    case["dtype"] = choose(["float32", *(DTYPES if has_half_types else DTYPES[:2])])
    if operator == "attention":
        extras = choose([[], ["bias"], ["bias", "edge_key", "edge_value"]])
        return case | {
            "heads": generator.randint(1, MAX_HEADS),
            "value_width": choose([width, width, choose(WIDTHS), choose(WIDTHS), None]),
            "extras": extras + choose([[], ["weight"]]),
            "dropout": choose([0.0, 0.3]),
        }
    if operator == "aggregation":
        return case | {"reduce": choose(["sum", "mean", "max", "min"])}
    if operator == "linear":
        return case | {"output_width": choose(WIDTHS)}
    if operator == "memory":
        return case | {
            "heads": generator.randint(1, min(MAX_HEADS, MAX_MEMORY_WIDTH // width)),
            "key_size": choose([width, generator.randint(1, width)]),
            "variant": choose(["sonnet", "patent"]),
            "gate_style": choose(["unit", "memory", None]),
        }
    return case


def draw_cases(target, operators, seed):
    """Return the cases in random order, so that a time limit leaves a uniform sample."""
    cases = [
        draw_case(operator, width, random.Random(f"{seed} {target} {operator} {width}"))
        for operator in operators
        for width in WIDTHS
    ]
    random.Random(f"{seed} {target}").shuffle(cases)
    return cases


def can_execute(target):
    features, settings = binding.get_host_cpu_features(), TARGETS[target]
    return settings is None or all(features.get(name) for name in settings.required_features)


def run_cases(target, cases, deadline=math.inf):
    """Yield a `Result` for each case that starts before `deadline`, a value of `time.time()`."""
    settings, pending = TARGETS[target], list(cases)
    execute = can_execute(target)
    options = {"execute": execute, "deadline": deadline}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "EDGEWISE_TEST_DEVICE": "cpu"}
    if settings is not None:
        options["torch_capability"] = settings.torch_capability
        environment["NUMBA_CPU_NAME"] = settings.cpu_name
        environment["NUMBA_CPU_FEATURES"] = settings.features
    while pending and time.time() < deadline:
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stderr:
            request = json.dumps(options | {"cases": pending})
            with subprocess.Popen(
                [sys.executable, WORKER_PATH, request],
                env=environment | {"NUMBA_CACHE_DIR": directory},
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            ) as worker:
                for line in worker.stdout:
                    cpu_seconds, error = json.loads(line)
                    status = "failed" if error else "executed" if execute else "compiled"
                    yield Result(target, pending.pop(0), status, cpu_seconds, error)
            if worker.returncode and pending:
                stderr.seek(0)
                error = f"worker exited with status {worker.returncode}: {stderr.read(2000)}"
                yield Result(target, pending.pop(0), "failed", error=error)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--targets", nargs="+", choices=TARGETS, default=["avx512", "avx2", "generic"]
    )
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--jobs", type=int, default=1, help="number of worker processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--time-limit", type=float, default=math.inf, help="start no case after this many seconds"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    deadline = time.time() + arguments.time_limit
    cases = {x: draw_cases(x, arguments.operators, arguments.seed) for x in arguments.targets}
    case_count = sum(map(len, cases.values()))
    batch_size = min(CASES_PER_PROCESS, math.ceil(case_count / arguments.jobs))
    batches = [[(x, batch) for batch in batched(cases[x], batch_size)] for x in cases]
    results = []

    def run_batch(batch):
        for result in run_cases(*batch, deadline):
            results.append(result)
            print(json.dumps(result._asdict()) + "\n", end="", flush=True)

    with ThreadPoolExecutor(arguments.jobs) as executor:
        list(executor.map(run_batch, chain.from_iterable(zip(*batches, strict=True))))

    counts = Counter((x.target, x.case["operator"], x.status) for x in results)
    for (target, operator, status), count in sorted(counts.items()):
        print(f"{target:15} {operator:12} {status:9} {count:4} of {len(WIDTHS)} widths")
    failures = [result for result in results if result.status == "failed"]
    for result in failures:
        print(f"FAILED on {result.target}: {result.case}\n{result.error}")
    print(f"{len(results)} of {case_count} cases ran, {len(failures)} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
