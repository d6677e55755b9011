"""How much memory this process may still take."""

import torch

from edgewise.data.room import free_on_machine
from edgewise.training.processes import on_this_machine


def free_memory(device: torch.device) -> int:
    """The bytes free on a CUDA GPU, or else this process's share of those on the machine."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        sharing = -(-on_this_machine() // torch.cuda.device_count())
        return torch.cuda.mem_get_info(device)[0] // sharing + cached
    return free_on_machine() // on_this_machine()
