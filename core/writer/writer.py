"""Chooses the kernel for each device, proves it, and runs a step's transfers with it."""

import functools
import importlib
from collections.abc import Sequence

import torch

from kvfill.core.writer import torch_path
from kvfill.core.writer.staging import SLOT_BYTES, Kernel, Stager
from kvfill.core.writer.transfer import Buffers, Targets, Transfer
from kvfill.log import logger

HOST = torch.device("cpu")
KERNEL_MODULES = {"cpu": "cpu_kernel", "cuda": "gpu_kernel"}


class Writer:
    """Writes to targets that were named up front, so that nothing is compiled inside a step."""

    def __init__(self, targets: Sequence[Targets], from_host: bool) -> None:
        devices = {each.device for each in targets}
        self._kernels = {device: proven_kernel(device) for device in devices}
        largest_page = max((int(each.page_bytes.max()) for each in targets), default=0)
        self._stagers = {
            device: Stager(device, proven_kernel(HOST), max(SLOT_BYTES, largest_page))
            for device in devices - {HOST}
            if from_host
        }
        self.launches = 0

    def write(self, transfers: Sequence[Transfer]) -> None:
        """Write in place. Nothing is written unless every transfer is within bounds."""
        for transfer in transfers:
            transfer.check_bounds()
        for device, kernel in self._kernels.items():
            here = [each for each in transfers if each.targets.device == device]
            if local := [each for each in here if each.buffers.device == device]:
                kernel(local)
                self.launches += 1
            for remote in (each for each in here if each.buffers.device != device):
                for piece in self._stagers[device].stage(remote):
                    kernel([piece])
                    self.launches += 1


@functools.cache
def proven_kernel(device: torch.device) -> Kernel:
    """The device's own kernel if it compiles and agrees with the torch path, else that path."""
    try:
        if device.type not in KERNEL_MODULES:
            raise NotImplementedError("there is none for this kind of device")
        kernel: Kernel = importlib.import_module(
            f"kvfill.core.writer.{KERNEL_MODULES[device.type]}"
        ).write
        if not torch.equal(_trial(kernel, device), _trial(torch_path.write, device)):
            raise RuntimeError("it wrote other bytes than the torch path")
    except Exception as error:
        logger.warning(
            "the %s kernel is not usable (%s: %s). Falling back to torch indexing: the same "
            "bytes, but a slower fill.",
            device.type,
            type(error).__name__,
            error,
        )
        return torch_path.write
    return kernel


def _trial(kernel: Kernel, device: torch.device) -> torch.Tensor:
    """Write dense, permuted and misaligned pages into scratch memory, and return it."""
    scratch = torch.zeros(3, 4 * 2 * 8 * 2304, dtype=torch.uint8, device=device)
    views = [
        scratch[0].view(4, 2, 8, 2304),
        scratch[1].view(4, 8, 2, 2304).transpose(1, 2)[..., :132],
        scratch[2].view(4, 2, 8, 2304)[..., 1:1100],
    ]
    source = (torch.arange(1 << 16) % 251 + 1).to(device, torch.uint8)
    rows, offsets = torch.tensor([3, 1]), torch.tensor([[0, 4096], [4, 64], [3, 10]])
    kernel([Transfer(Targets(views), rows, Buffers([source]), torch.tensor([[0]]), offsets)])
    return scratch
