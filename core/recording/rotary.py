"""How a layer's keys depend on their position, and how to move them to another."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat, NonNegativeInt


class RotaryRule(BaseModel):
    """From one token to the next, each pair of key channels turns by its frequency."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    frequencies: list[FiniteFloat]  # in radians; none for keys that hold no position
    pairing: Literal["halves", "neighbours"] = "halves"
    first_channel: NonNegativeInt = 0

    @property
    def channels(self) -> slice:
        return slice(self.first_channel, self.first_channel + 2 * len(self.frequencies))

    def turns(self, shifts: torch.Tensor) -> torch.Tensor:
        """The cosines and the sines, `[2, len(shifts), pairs]`, for moves by so many tokens."""
        # In float32, an angle at a million tokens would be off by a twentieth of a radian.
        angles = shifts[:, None] * torch.tensor(self.frequencies, dtype=torch.float64)
        return torch.stack([angles.cos(), angles.sin()]).float()

    def rotate_(self, rotary_channels: torch.Tensor, turns: torch.Tensor) -> None:
        """Turn `[..., tokens, channels]` of any float type in place."""
        if self.pairing == "halves":
            first, second = rotary_channels.chunk(2, dim=-1)
        else:
            first, second = rotary_channels[..., 0::2], rotary_channels[..., 1::2]
        cos, sin = turns
        turned_first = (first * cos).addcmul_(second, sin, value=-1)
        second.copy_((second * cos).addcmul_(first, sin))
        first.copy_(turned_first)


class RotaryLayers(RotaryRule):
    """A rule in a manifest, with the layers that were seen to follow it."""

    layers: list[str]
