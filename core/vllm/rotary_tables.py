"""The rotary frequencies that a worker's models could have applied to their keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from kvfill.core.recording.rotary_fit import frequencies_of
from kvfill.core.vllm import compat

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase


def rotary_spectra(worker: WorkerBase) -> list[list[float]]:
    """Read from the tables themselves, so that every way of scaling them is covered."""
    # vLLM's registry has a drafter's modules too, and the model those that it built by itself.
    modules = dict.fromkeys([*compat.rotary_modules(), *worker.get_model().modules()])
    return [spectrum for module in modules for spectrum in _spectra(module) if spectrum]


def _spectra(module: torch.nn.Module) -> Iterator[list[float] | None]:
    if isinstance(table := getattr(module, "cos_sin_cache", None), torch.Tensor):
        yield frequencies_of(table)
    if isinstance(table := getattr(module, "long_short_cos_sin_cache", None), torch.Tensor):
        short, long = table.tensor_split([vars(module)["original_max_position_embeddings"]])
        yield frequencies_of(long if module.use_long_rope else short)
    # A model of the Transformers backend keeps no table.
    if isinstance(frequencies := getattr(module, "inv_freq", None), torch.Tensor):
        yield frequencies.flatten().tolist()
