"""What a strategy is handed. None of it is a vLLM type, a stride or a packed format."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from kvfill.core.cache.page_format import LayerKind, PageFormat
from kvfill.plugins.hashing import key_of, key_of_long, page_words

Fidelity = Literal["exact", "stitched", "tiled", "synthetic"]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One tensor of the cache. Each recurrent state of a model's layer is a `Layer` of its own."""

    name: str
    kind: LayerKind
    shape: tuple[int, ...]
    """The values in one page: `(tokens, heads, channels)`, or a state's own shape."""
    dtype: torch.dtype
    """What the values are stored as. kvfill converts them, so a strategy need not."""
    key_channels: int = 0
    """How many of the leading channels are the key; the rest are the value."""
    shard: int = 0
    """Equal on ranks that hold the same data, and different otherwise."""
    encoding: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Opaque JSON. Raw pages of this layer are valid wherever it is equal."""
    page_bytes: int = 0
    """The size of one raw page."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def key(self) -> int:
        """A hash of the name and the shard."""
        return key_of(f"{self.name}/{self.shard}".encode())


def seed_factor(layer: Layer) -> int:
    """A page's word times this has the page's seed in its upper half."""
    return layer.key | 1


def layer_of(name: str, page: PageFormat, shard: int = 0) -> Layer:
    """What a strategy is told of a layer with this format."""
    return Layer(
        name=name,
        kind=page.kind,
        shape=tuple(page.shape),
        dtype=page.codec.dtype,
        key_channels=0 if page.kind == "state" else page.key_channels,
        shard=shard,
        encoding=page.model_dump(),
        page_bytes=page.page_bytes,
    )


@dataclass(frozen=True, kw_only=True)
class Pages:
    """Pages to fill, from any number of requests: int64 tensors on the host, an item a page."""

    block_ids: torch.Tensor
    """The scheduler's block that holds the page. It changes from run to run."""
    positions: torch.Tensor
    """The page's index in its request's context; 0 for a recurrent state."""
    keys: torch.Tensor
    """The request's key: a hash of its prompt, unless the strategy's `Offer` set another."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: slice | torch.Tensor) -> "Pages":
        return Pages(
            block_ids=self.block_ids[index], positions=self.positions[index], keys=self.keys[index]
        )

    def seeds(self, layers: Layer | Sequence[Layer], seed: int = 0) -> torch.Tensor:
        """A 32-bit hash of the seed, request key, layer and position, for each page.

        The shape is `[pages]` for one layer, and `[layers, pages]` for a sequence of them.
        """
        if isinstance(layers, Layer):
            return self.seeds([layers], seed)[0]
        of_page = torch.from_numpy(page_words(self.keys.numpy(), self.positions.numpy(), seed))
        # One multiplication by an odd number for each layer keeps the large array's work small.
        seeds = torch.tensor([[seed_factor(layer)] for layer in layers]) * of_page
        return seeds.bitwise_right_shift_(32).bitwise_and_(0xFFFFFFFF)


@dataclass(frozen=True, kw_only=True)
class Cache:
    """One worker's share of the KV cache."""

    layers: Sequence[Layer]
    rank: int = 0
    identity: Callable[[], Mapping[str, Any]] = dict
    """Returns opaque JSON on the model and its parallel sizes. It reads from the checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request, as the scheduler asks about it."""

    prompt: Sequence[int]
    generated: int = 0
    """The tokens that it had generated when it was preempted; 0 for a new request."""
    adapter: str | None = None
    """The name of its LoRA adapter."""

    @property
    def fillable(self) -> int:
        """Every token but the last, which the engine decodes."""
        return len(self.prompt) + self.generated - 1

    @cached_property
    def prompt_bytes(self) -> bytes:
        """The prompt as native 32-bit integers."""
        if isinstance(self.prompt, array) and self.prompt.itemsize == 4:
            return self.prompt.tobytes()
        tokens = array("I")  # `fromlist` is quicker than the constructor, and "I" than "i".
        tokens.fromlist(self.prompt if isinstance(self.prompt, list) else list(self.prompt))
        return tokens.tobytes()

    @cached_property
    def key(self) -> int:
        """A hash of the prompt."""
        return key_of_long(self.prompt_bytes)


@dataclass(frozen=True)
class Offer:
    """How many of a request's leading tokens a strategy supplies. The engine computes the rest."""

    tokens: int
    fidelity: Fidelity = "synthetic"
    key: int | None = None
    """What the workers see in `Pages.keys`: an int64, by default the request's own key."""
