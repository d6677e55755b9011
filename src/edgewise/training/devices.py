"""Where a network runs, and in which floating-point type."""

from typing import Literal, get_args

import torch

from edgewise.data.errors import InputError, listing

Precision = Literal["float32", "bfloat16", "float16"]


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device named, checked to be usable; by default a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device {name} is not a device. Try cpu, cuda or cuda:1.") from error
    accelerator = torch.accelerator.current_accelerator()
    if device.type != "cpu" and (
        accelerator is None
        or device.type != accelerator.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise InputError(f"--device {name} is not available to PyTorch here. Try --device cpu.")
    return device


def check_precision(precision: Precision, device: torch.device) -> None:
    if precision not in get_args(Precision):
        raise InputError(
            f"--precision must be one of {listing(get_args(Precision))}, not {precision!r}."
        )
    if precision == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("This GPU has no bfloat16. Try --precision float16.")


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    """Inside it, products are computed in `precision`. The weights stay float32."""
    if precision == "float32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, getattr(torch, precision))
