"""Between the host's memory and a GPU's.

A GPU reads pinned host memory in place, at the host's own addresses, and a copy from it makes the
host wait for nothing. Neither holds for ordinary, pageable memory.
"""

import torch

HOST = torch.device("cpu")


def reaches(device: torch.device) -> bool:
    """Whether the device has memory of its own, and can read the host's pinned memory."""
    return device.type == "cuda"


def host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Host memory that this device can read.

    Torch hands a pinned block out again only once its own copies from it have run. It does not know
    of a kernel that reads the block in place, so such a block must be kept.
    """
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on that device, with no wait for the device's queued work."""
    if not (tensor.is_cpu and reaches(device)):
        return tensor.to(device)
    pinned = host_bytes(tensor.nbytes, device).view(tensor.dtype).view(tensor.shape)
    return pinned.copy_(tensor).to(device, non_blocking=True)
