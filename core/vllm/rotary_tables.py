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
    if (table := _table(module, "cos_sin_cache")) is not None:
        yield frequencies_of(table)
    if (table := _table(module, "long_short_cos_sin_cache")) is not None:
        short, long = table.tensor_split([vars(module)["original_max_position_embeddings"]])
        yield frequencies_of(long if module.use_long_rope else short)
    # A model of the Transformers backend keeps no table.
    if (frequencies := _table(module, "inv_freq")) is not None:
        yield frequencies.flatten().tolist()


def _table(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """A vision tower that this worker skips is built on the meta device, and holds no values."""
    table = getattr(module, name, None)
    return table if isinstance(table, torch.Tensor) and not table.is_meta else None
