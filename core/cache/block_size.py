"""The rule by which vLLM chooses a group's kernel block size, as a cross-check on the tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvfill.errors import KVFillError


@dataclass(frozen=True)
class MultipleOf:
    base: int

    def __str__(self) -> str:
        return f"any multiple of {self.base}"


BackendSizes = Mapping[str, Sequence[int | MultipleOf]]


def select_kernel_block_size(manager_size: int, backends: BackendSizes) -> int:
    """The manager size if all accept it, else the largest listed divisor that all accept."""
    listed = {size for sizes in backends.values() for size in sizes if isinstance(size, int)}
    divisors = sorted((size for size in listed if manager_size % size == 0), reverse=True)
    for size in (manager_size, *divisors):
        if all(_accepts(sizes, size) for sizes in backends.values()):
            return size
    raise KVFillError(
        f"no kernel block size divides {manager_size} and suits every backend "
        f"({describe_backends(backends)})"
    )


def describe_backends(backends: BackendSizes) -> str:
    return "; ".join(f"{name}: {', '.join(map(str, sizes))}" for name, sizes in backends.items())


def _accepts(sizes: Sequence[int | MultipleOf], size: int) -> bool:
    return any(size == each if isinstance(each, int) else size % each.base == 0 for each in sizes)
