"""What Triton's interpreter needs in order to run vLLM's kernels, and to run them sooner."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter


def patch_interpreter() -> None:
    _accept_integer_masks()
    _shield_arguments_from_grids()
    _patch_the_language_once()
    builder = interpreter.interpreter_builder
    # Each integer operation would be repeated in 64 bits, for an assertion that is switched off.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _accept_integer_masks() -> None:
    """A mask that was combined with a Python bool holds integers, which loads and stores refuse."""
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store

    def as_bool(mask: Any) -> Any:
        return interpreter.TensorHandle(mask.data.astype(bool, copy=False), mask.dtype)

    def masked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        return load(pointers, as_bool(mask), *rest)

    def masked_store(pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        return store(pointers, values, as_bool(mask), *rest)

    builder.create_masked_load, builder.create_masked_store = masked_load, masked_store


def _shield_arguments_from_grids() -> None:
    """The grid function of `causal_conv1d` edits the dict that the kernel is then called with."""

    class Executor(interpreter.GridExecutor):  # type: ignore[misc]
        def __init__(self, kernel: Any, names: list[str], grid: Any, *rest: Any) -> None:
            shielded = (lambda arguments: grid(arguments.copy())) if callable(grid) else grid
            super().__init__(kernel, names, shielded, *rest)

    interpreter.GridExecutor = Executor


def _patch_the_language_once() -> None:
    """Each call of a kernel or helper would swap every builtin of `triton.language` in again.

    Nothing is compiled in this process, so they need never be swapped back.
    """
    patch = interpreter._patch_lang

    @functools.cache
    def patch_for(function: Callable[..., Any]) -> Any:
        patch(function)
        return interpreter._LangPatchScope()  # Empty, so restoring it does nothing.

    interpreter._patch_lang = patch_for
