"""Floats as the bytes of a cache's number types, with and without scales, and back."""

import functools
from typing import Literal, NamedTuple

import torch

FP4 = torch.float4_e2m1fn_x2  # two values a byte, the even channel in the low four bits
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_SIGN = 8
E4M3 = torch.float8_e4m3fn
SMALLEST_SCALE = 2.0**-100
SMALLEST_E4M3 = 2.0**-9
# A swizzled tile holds the scales of this many tokens.
SWIZZLED_TOKENS = 4


class Section(NamedTuple):
    """Consecutive channels that are stored alike. Its tensors are `[..., tokens, channels]`."""

    channels: int
    dtype: torch.dtype
    group: int = 0  # channels that share a scale; 0 for no scale
    scale: Literal["fp32", "fp32_power_of_2", "ue8m0", "e4m3"] = "fp32"
    scale_order: Literal["linear", "transposed", "swizzled"] = "linear"

    @property
    def data_bytes(self) -> int:
        return self.channels // 2 if self.dtype == FP4 else self.channels * self.dtype.itemsize

    @property
    def scale_bytes(self) -> int:
        if not self.group:
            return 0
        return self.channels // self.group * (4 if self.scale.startswith("fp32") else 1)

    @property
    def largest(self) -> float:
        if not self.group:
            return largest(self.dtype)
        return largest(FP4) * largest(E4M3) if self.scale == "e4m3" else largest(torch.float32)

    def encode(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The bytes of the data, and of the scales."""
        if not self.group:
            no_scales = values.new_empty((*values.shape[:-1], 0), dtype=torch.uint8)
            return to_bytes(values, self.dtype), no_scales
        groups = values.float().nan_to_num().unflatten(-1, (-1, self.group))
        stored = self._store_scales(groups.abs().amax(-1))
        data = to_bytes((groups / self._load_scales(stored)[..., None]).flatten(-2), self.dtype)
        return data, self.reorder(stored)

    def decode(self, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = from_bytes(data, self.dtype)
        if not self.group:
            return values
        factors = self._load_scales(self.reorder(scales, back=True))
        return values * factors.repeat_interleave(self.group, dim=-1)

    def _store_scales(self, peaks: torch.Tensor) -> torch.Tensor:
        # Like vLLM, stop at 224 in FNUZ: its last code is NaN to a kernel that reads OCP.
        limit = 224.0 if self.dtype == torch.float8_e4m3fnuz else largest(self.dtype)
        scales = (peaks / limit).clamp_(min=SMALLEST_SCALE)
        if self.scale == "e4m3":
            scales.clamp_(SMALLEST_E4M3, largest(E4M3))
            nearest = scales.to(E4M3)
            return nearest.view(torch.uint8) + (nearest.float() < scales)  # up, so nothing clips
        if self.scale == "ue8m0":
            return (scales.log2().ceil() + 127).to(torch.uint8)
        if self.scale == "fp32_power_of_2":  # Some kernels keep only a scale's exponent.
            scales = scales.log2().ceil().exp2()
        return scales.contiguous().view(torch.uint8)

    def _load_scales(self, stored: torch.Tensor) -> torch.Tensor:
        if self.scale == "ue8m0":
            return torch.exp2(stored.float() - 127)
        return from_bytes(stored, E4M3 if self.scale == "e4m3" else torch.float32)

    def reorder(self, scales: torch.Tensor, back: bool = False) -> torch.Tensor:
        """Each of the other orders is a transposed tile: of one token's scales, or of four's."""
        if self.scale_order == "linear":
            return scales
        count = scales.shape[-1]
        tile = (SWIZZLED_TOKENS, count) if self.scale_order == "swizzled" else (count // 4, 4)
        return scales.reshape(-1, *(tile[::-1] if back else tile)).mT.reshape(scales.shape)


def largest(dtype: torch.dtype) -> float:
    if dtype == FP4:
        return float(FP4_MAGNITUDES[-1])
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


def to_bytes(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Values as `dtype`, clamped first: a cast alone would turn large ones into NaN or infinity."""
    if dtype == FP4:  # Torch cannot cast to it.
        magnitudes = _fp4_magnitudes(values.device)
        midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
        codes = torch.bucketize(values.abs().contiguous(), midpoints).to(torch.uint8)
        codes += (values < 0).to(torch.uint8) * FP4_SIGN
        return codes[..., ::2] | codes[..., 1::2] << 4
    if values.dtype != dtype:
        limit = min(largest(dtype), largest(torch.float32))
        values = values.float().clamp(-limit, limit)
        values = (values if dtype.is_floating_point else values.round_()).to(dtype)
    return values.contiguous().view(torch.uint8)


def from_bytes(raw: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == FP4:
        codes = torch.stack([raw & 15, raw >> 4], dim=-1).flatten(-2).long()
        magnitudes = _fp4_magnitudes(raw.device)
        return torch.cat([magnitudes, -magnitudes])[codes]
    # The copy aligns the bytes for a wider type.
    return raw.flatten().clone().view(dtype).view(*raw.shape[:-1], -1).float()


@functools.cache
def _fp4_magnitudes(device: torch.device) -> torch.Tensor:
    """Kept, since a copy to a device inside a step would make the host wait."""
    return FP4_MAGNITUDES.to(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
