"""Compile the relational memory's Triton kernels with no GPU: `compile_triton_memory.py 80 90`.

The kernels are called as usual, on CPU tensors, but each launch stops once it has compiled. For
each architecture and kernel, one line of JSON gives the resources that it needs.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from compile_triton import compile_instead_of_launching

import edgewise as ew
from edgewise.ops.triton import memory


def compile_kernels(architecture, core, batch_and_step_counts):
    """Return each distinct binary that training and inference launch at these sizes."""
    binaries = compile_instead_of_launching(architecture)
    for batch, steps in batch_and_step_counts:
        tensors = [
            core.initial_memory(batch),
            torch.zeros(batch, steps, core.input_rows, core.width),
            torch.zeros(batch, steps, 2 * core.width) if core.gate_style else None,
            torch.zeros(batch, steps, dtype=torch.bool),
            None,
            *(parameter.detach() for parameter in core.step_parameters()),
        ]
        memory.forward(tensors, core.form, False)
        outputs, tape = memory.forward(tensors, core.form, True)
        memory.backward(outputs, tape, tensors, [False] * len(tensors), core.form)
    return list(binaries.values())


def get_resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": binary.name,
        "architecture": binary.metadata.target.arch,
        "registers": registers,
        "stack_bytes": stack_bytes,
        "shared_bytes": binary.metadata.shared,
        "has_atomics": "tt.atomic" in binary.asm["ttir"],
    }


if __name__ == "__main__":
    core = ew.nn.RelationalMemory(5, mem_slots=4, head_size=16, num_heads=4)
    for architecture in map(int, sys.argv[1:]):
        for binary in compile_kernels(architecture, core, [(1, 1), (3, 7), (32, 16)]):
            print(json.dumps(get_resources(binary)))
