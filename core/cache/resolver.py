"""Maps each KV group's manager blocks to rows of the tensors that vLLM registered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvfill.core.cache.block_size import BackendSizes, describe_backends, select_kernel_block_size
from kvfill.core.cache.page_format import PageFormat
from kvfill.errors import KVFillError
from kvfill.log import logger
from kvfill.plugins.inputs import Layer, layer_of

GroupKind = Literal["full", "window", "state", "ring"]
NULL_BLOCK = 0


@dataclass(frozen=True)
class Group:
    """What the connector knows of a KV group, in the scheduler and in the workers alike."""

    index: int
    kind: GroupKind
    block_size: int
    block_span: int  # tokens of context that a block covers: more under decode context parallel
    num_blocks: int
    skipped: str | None = None  # why nothing is written to it
    unknown_kind: str | None = None  # vLLM's class for it, where `kind` is only a guess
    keeps_startup_fill: bool = True
    fill_replaces_zeroing: bool = False  # vLLM zeroes its new blocks, and a fill covers them
    window_tokens: int | None = None  # the earlier tokens that a sliding window keeps
    backs_only_window: bool = False  # a prefill leaves its earlier columns null

    @property
    def is_positional(self) -> bool:
        """Whether its blocks hold tokens, and not a state that is right for one length only."""
        return self.kind in ("full", "window")


@dataclass(frozen=True)
class CacheLayer:
    """One tensor of a worker's cache."""

    name: str
    page_format: PageFormat
    # Bytes [pages, heads, slots, bytes], strided as vLLM made them. Where a page is several of
    # the kernel's, it has one head, and those take that axis.
    view: torch.Tensor
    shard: int = 0
    replica_of: int | None = None  # the rank that vLLM says has the same bytes

    @cached_property
    def layer(self) -> Layer:
        return layer_of(self.name, self.page_format, self.shard)

    @property
    def is_opaque(self) -> bool:
        """Whether only zeros and recorded bytes are safe in it."""
        return self.page_format.format == "opaque"

    def planes(self) -> list[torch.Tensor]:
        return self.page_format.planes(self.view)


@dataclass(frozen=True)
class ResolvedGroup:
    """A group with its layers on this worker."""

    group: Group
    layers: Sequence[CacheLayer]
    split: int = 1  # pages in a manager block

    def check_blocks(self, block_ids: NDArray[np.int32]) -> None:
        for block_id in (block_ids.min(), block_ids.max()):
            if not 0 <= block_id < self.group.num_blocks:
                raise KVFillError(
                    f"block ID {block_id} is out of range: KV group {self.group.index} has "
                    f"{self.group.num_blocks} blocks"
                )

    def pages_of(self, blocks: torch.Tensor) -> torch.Tensor:
        """Rows for block IDs, and likewise page positions for block columns."""
        return (blocks[:, None] * self.split + torch.arange(self.split)).flatten()


def formats_overlay(groups: Sequence[ResolvedGroup]) -> bool:
    """Whether bytes that are valid in one of these groups can read as NaN in another."""
    pages = [layer.page_format for group in groups for layer in group.layers]
    # Floats of one type are valid wherever they fall; scales are valid only in their place.
    formats = {(page.dtype, page.codec.is_elementwise or page.codec) for page in pages}
    with_layers = [group for group in groups if group.layers]
    return len(with_layers) > 1 and len(formats) > 1


class Paging(NamedTuple):
    """A registered tensor's pages, and the slots in one of them and in one manager block."""

    num_pages: int
    page_slots: int
    block_slots: int


def resolve_split(group: Group, tensors: Mapping[str, Paging], backends: BackendSizes) -> int:
    """Pages in a manager block.

    A page's size tells it, and the number of pages does not: an extensible cache can register
    its whole reservation, of which only the first `num_blocks` blocks are mapped.
    """

    def refuse(problem: str) -> KVFillError:
        listed = f" (its backends accept {describe_backends(backends)})" if backends else ""
        return KVFillError(f"cannot place the blocks of KV group {group.index}: {problem}{listed}")

    splits = {}
    for name, (num_pages, page_slots, block_slots) in tensors.items():
        split, rest = divmod(block_slots, page_slots)
        if rest or group.block_size % split:
            raise refuse(f"{name} has pages of {page_slots} slots, in blocks of {block_slots}")
        if num_pages < group.num_blocks * split:
            raise refuse(
                f"{name} has {num_pages} pages, too few for {group.num_blocks} blocks of {split}"
            )
        splits[split] = name
    if len(splits) > 1:
        raise refuse(" and ".join(f"{name} has {n} pages a block" for n, name in splits.items()))
    (split,) = splits
    # An unsplit group proves nothing: vLLM leaves some whole whatever their backends list.
    if split > 1 and backends:
        _cross_check(group, group.block_size // split, backends)
    return split


def _cross_check(group: Group, kernel_block_size: int, backends: BackendSizes) -> None:
    try:
        agrees = select_kernel_block_size(group.block_size, backends) == kernel_block_size
    except KVFillError:
        agrees = False
    if not agrees:
        logger.warning(
            "KV group %d has kernel blocks of %d, which is not what its backends' sizes select "
            "(%s). Going by the tensors.",
            group.index,
            kernel_block_size,
            describe_backends(backends),
        )
