"""Makes kvfill treat the host as a GPU behind a bus, so that all but CUDA's own calls run."""

import importlib.util

import numpy as np
import torch

from kvfill.core.fill.replay.spare import SpareResources
from kvfill.core.writer import BankTransfer, Place, bus, trials, writer


class SimulatedGpu:
    """It has this much room for a recording. `crossed` counts the bytes that kernels read there."""

    def __init__(self, monkeypatch, for_files=0, for_stream=0):
        self._monkeypatch, self.pinned, self.crossed = monkeypatch, [], 0
        allocate = bus.host_bytes

        def host_bytes(size, device):
            self.pinned.append(allocate(size, device))
            return self.pinned[-1]

        monkeypatch.setattr(bus, "reaches", lambda device: True)
        monkeypatch.setattr(bus, "host_bytes", host_bytes)
        monkeypatch.setattr(writer, "SLOT_BYTES", 64 << 10)
        monkeypatch.setattr(SpareResources, "for_files", lambda spare, device: for_files)
        monkeypatch.setattr(SpareResources, "for_stream", lambda spare, device: for_stream)
        self.use(trials.proven_kernel(bus.HOST), trials.proven_mover)

    def use(self, kernel, mover_for):
        def write(transfers):
            self._count(transfers)
            kernel(transfers)

        def counting_mover(device, layout):
            mover = mover_for(bus.HOST, layout)
            return mover and (lambda moves: self._count([moves]) or mover(moves))

        self._monkeypatch.setattr(writer, "proven_kernel", lambda device: write)
        self._monkeypatch.setattr(writer, "proven_mover", counting_mover)

    def use_triton(self):
        """Under its interpreter. Returns a list that gets the addresses of every byte loaded."""
        from triton.runtime.interpreter import interpreter_builder as builder

        self._monkeypatch.setenv("TRITON_INTERPRET", "1")
        kernel, moves = map(_imported_anew, ("gpu_kernel", "gpu_moves"))
        self.use(kernel.write, lambda device, layout: moves.move)
        loaded, load = [], builder.create_masked_load

        def watched_load(pointers, mask, *rest):
            values = load(pointers, mask, *rest)
            firsts = pointers.data[mask.data.astype(bool)].astype(np.int64)
            loaded.append((firsts[:, None] + np.arange(values.data.itemsize)).ravel())
            return values

        self._monkeypatch.setattr(builder, "create_masked_load", watched_load)
        return loaded

    def is_pinned(self, tensor):
        start = tensor.untyped_storage().data_ptr()
        return any(start == block.untyped_storage().data_ptr() for block in self.pinned)

    def _count(self, work):
        for each in work:
            if not isinstance(each, BankTransfer):
                places = np.array(each.buffers.places)[each.which]
                assert not (places == Place.PAGEABLE).any(), "a GPU cannot read pageable memory"
                for index in np.unique(each.which[places == Place.PINNED]):
                    assert self.is_pinned(each.buffers.tensors[index])
                on_host = np.broadcast_to(places == Place.PINNED, each.offsets.shape)
                self.crossed += int((on_host * each.targets.page_bytes).sum())


class WaitsForbidden(torch.utils._python_dispatch.TorchDispatchMode):
    """What `VLLM_GPU_SYNC_CHECK=error` refuses, with the meta device in a GPU's place.

    Reading a meta tensor raises by itself. `uploads` counts the copies that were let through.
    """

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self.uploads = gpu, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        given = torch.utils._pytree.tree_leaves(args)
        on_host = [each for each in given if torch.is_tensor(each) and each.is_cpu and each.ndim]
        if on_host and torch.is_tensor(result) and result.is_meta:
            assert function is torch.ops.aten._to_copy.default, f"{function} mixes devices"
            assert kwargs.get("non_blocking"), "a copy waits for the device"
            assert self._gpu.is_pinned(args[0]), "a copy is from pageable memory"
            assert args[0].is_contiguous()
            self.uploads += 1
        return result


def _imported_anew(name):
    spec = importlib.util.find_spec(f"kvfill.core.writer.{name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
