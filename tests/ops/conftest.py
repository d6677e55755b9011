from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import DEVICE, KERNELS


@pytest.fixture(autouse=True)
def on_the_device_with_nan_in_fresh_buffers():
    """In deterministic mode PyTorch fills `empty` with NaN, so that unwritten cells show."""
    torch.use_deterministic_algorithms(True)
    torch.set_default_device(None if DEVICE == "cpu" else DEVICE)
    with np.errstate(all="ignore"):  # the interpreter computes masked lanes too, in NumPy
        yield
    torch.set_default_device(None)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Remove the work in Triton's interpreter that takes most of its time and changes no result."""
    if DEVICE != "cpu" or "triton" not in KERNELS:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    monkeypatch.setattr("edgewise.ops.schedule.MIN_CHUNK_SIZE", 24)  # fewer steps along hubs
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    original, constants = InterpretedFunction.__call__, {}

    def call(self, *arguments, **options):
        # The original rebinds the whole language, as the launch has already done for our helpers.
        if not self.fn.__module__.startswith("edgewise"):
            return original(self, *arguments, **options)
        if self.fn.__name__ not in ("get_heads", "_get_columns"):
            return self.rewrite()(*arguments, **options)
        key = self.fn, interpreter_builder.grid_idx[1], *arguments
        if key not in constants:
            constants[key] = self.rewrite()(*arguments)
        return constants[key]

    monkeypatch.setattr(InterpretedFunction, "__call__", call)
