"""Maps each KV group's manager blocks to kernel pages, from the tensors that vLLM registered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import torch

from kvfill.core.cache.block_size import BackendSizes, describe_backends, select_kernel_block_size
from kvfill.core.cache.codec import Codec
from kvfill.errors import KVFillError
from kvfill.log import logger
from kvfill.plugins import Layer

GroupKind = Literal["full", "window", "state", "ring"]
NULL_BLOCK = 0


@dataclass(frozen=True)
class Group:
    """What both halves of the connector know about a KV group."""

    index: int
    kind: GroupKind
    block_size: int
    block_span: int  # tokens of context that a block covers: more under decode context parallel
    num_blocks: int
    skipped: str | None = None  # why nothing is written to it
    keeps_startup_fill: bool = True

    @property
    def is_positional(self) -> bool:
        """Whether its blocks hold tokens, and not a state that is right for one length only."""
        return self.kind in ("full", "window")


@dataclass(frozen=True)
class CacheLayer:
    layer: Layer
    codec: Codec
    view: torch.Tensor  # bytes [kernel pages, heads, slots, bytes], strided as vLLM made them
    keeps_order: bool = True  # whether channels and tokens land where a strategy put them

    def planes(self) -> list[torch.Tensor]:
        """The view, cut where a format keeps its scales at the page's end."""
        if len(self.codec.record_bytes) == 1:
            return [self.view]
        rows, _, slots, size = self.view.shape
        whole = self.view.view(rows, 1, 1, slots * size)  # `view` fails rather than copy
        return list(whole.split([slots * record for record in self.codec.record_bytes], dim=3))


@dataclass(frozen=True)
class ResolvedGroup:
    group: Group
    layers: Sequence[CacheLayer]
    split: int = 1  # kernel pages in a manager block

    @property
    def kernel_block_size(self) -> int:
        return self.group.block_size // self.split

    def check_blocks(self, block_ids: torch.Tensor) -> None:
        for block_id in map(int, torch.aminmax(block_ids)):
            if not 0 <= block_id < self.group.num_blocks:
                raise KVFillError(
                    f"block ID {block_id} is out of range: KV group {self.group.index} has "
                    f"{self.group.num_blocks} blocks"
                )

    def pages_of(self, blocks: torch.Tensor) -> torch.Tensor:
        """Rows for block IDs, and likewise page positions for block columns."""
        return (blocks[:, None] * self.split + torch.arange(self.split)).flatten()


def resolve_split(
    group: Group,
    shapes: Mapping[str, tuple[Sequence[int], int | Fraction]],
    backends: BackendSizes,
) -> int:
    """Kernel pages in a manager block, from each layer's tensor shape and tokens in a slot."""

    def refuse(problem: str) -> KVFillError:
        listed = f" (its backends accept {describe_backends(backends)})" if backends else ""
        return KVFillError(f"cannot place the blocks of KV group {group.index}: {problem}{listed}")

    splits = {}
    for name, (shape, tokens_per_slot) in shapes.items():
        if len(shape) != 4:
            raise refuse(f"{name} has shape {list(shape)}, not [pages, heads, slots, content]")
        split, rest = divmod(shape[0], group.num_blocks)
        if rest or not split or group.block_size % split:
            raise refuse(
                f"the {shape[0]} pages of {name} do not divide into {group.num_blocks} blocks "
                f"of {group.block_size} tokens"
            )
        slots = group.block_size // split // tokens_per_slot if tokens_per_slot > 0 else 1
        if shape[2] != slots:
            raise refuse(f"a page of {name} has {shape[2]} slots, not {slots}")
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
