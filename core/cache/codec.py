"""Turns a token's values into the bytes that a cache format holds, and back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

Format = Literal[
    "plain", "keys_transposed", "per_token_head", "ds_mla", "ds_mla_v4", "indexer", "opaque"
]
SMALLEST_SCALE = 2.0**-100


class Section(NamedTuple):
    """Consecutive channels that are stored alike."""

    channels: int
    dtype: torch.dtype
    group: int = 0  # channels that share a scale; 0 for no scale
    scale: Literal["fp32", "fp32_power_of_2", "ue8m0"] = "fp32"

    @property
    def scale_bytes(self) -> int:
        return self.channels // self.group * (1 if self.scale == "ue8m0" else 4)


class Field(NamedTuple):
    """Part of a token's record: a section's data or scales, or one byte of padding."""

    role: Literal["data", "scales", "pad"]
    section: int = 0


@dataclass(frozen=True)
class Codec:
    """A page is one or two planes, and a plane is a record for each head and token."""

    format: Format
    dtype: torch.dtype
    key_channels: int
    value_channels: int = 0

    @property
    def channels(self) -> int:
        return self.key_channels + self.value_channels

    @property
    def is_elementwise(self) -> bool:
        return self.format in ("plain", "keys_transposed", "opaque")

    @cached_property
    def _layout(self) -> tuple[list[Section], list[list[Field]]]:
        data, scales, second_data = Field("data"), Field("scales"), Field("data", 1)
        rotary = Section(64, torch.bfloat16)
        match self.format:
            case "per_token_head":
                sides = (self.key_channels, self.value_channels)
                sections = [Section(side, self.dtype, side) for side in sides]
                return sections, [[data, scales, second_data, Field("scales", 1)]]
            case "ds_mla":
                latent = Section(512, self.dtype, 128, "fp32_power_of_2")
                return [latent, rotary], [[data, scales, second_data]]
            case "ds_mla_v4":
                latent = Section(448, self.dtype, 64, "ue8m0")
                return [latent, rotary], [[data, second_data], [scales, Field("pad")]]
            case "indexer":
                keys = Section(self.channels, self.dtype, 128, "fp32_power_of_2")
                return [keys], [[data], [scales]]
            case _:
                return [Section(self.channels, self.dtype)], [[data]]

    @cached_property
    def record_bytes(self) -> list[int]:
        """The size of one token's record in each plane."""
        return [sum(map(self._field_bytes, plane)) for plane in self._layout[1]]

    def encode(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Floats `[..., channels]` as bytes `[..., record_bytes]` for each plane."""
        sections, planes = self._layout
        fields = {Field("pad"): values.new_zeros((*values.shape[:-1], 1), dtype=torch.uint8)}
        parts = values.split([section.channels for section in sections], dim=-1)
        for index, (section, part) in enumerate(zip(sections, parts, strict=True)):
            if section.group:
                part, fields[Field("scales", index)] = _scale_down(part.float(), section)
            fields[Field("data", index)] = to_bytes(part, section.dtype)
        return [torch.cat([fields[field] for field in plane], dim=-1) for plane in planes]

    def decode(self, pages: torch.Tensor) -> torch.Tensor:
        """Raw pages `[count, heads, tokens, bytes]` as floats `[..., channels]`."""
        sections, planes = self._layout
        count, heads, tokens, _ = pages.shape
        fields: dict[Field, torch.Tensor] = {}
        sizes = [tokens * size for size in self.record_bytes]
        for plane, raw in zip(planes, pages.flatten(2).split(sizes, dim=2), strict=True):
            records = raw.reshape(count, heads, tokens, -1)
            parts = records.split([self._field_bytes(field) for field in plane], dim=-1)
            fields.update(zip(plane, parts, strict=True))
        decoded = []
        for index, section in enumerate(sections):
            values = _reinterpret(fields[Field("data", index)], section.dtype).float()
            if section.group:
                stored = fields[Field("scales", index)]
                if section.scale == "ue8m0":
                    scales = torch.exp2(stored.float() - 127)
                else:
                    scales = _reinterpret(stored, torch.float32)
                values = values * scales.repeat_interleave(section.group, dim=-1)
            decoded.append(values)
        values = torch.cat(decoded, dim=-1)
        if self.format != "keys_transposed":
            return values
        keys, rest = values.flatten(2).tensor_split([tokens * self.key_channels], dim=2)
        return torch.cat([keys.unflatten(2, (-1, tokens)).mT, rest.unflatten(2, (tokens, -1))], -1)

    def arrange(self, pages: torch.Tensor) -> torch.Tensor:
        """A strategy's `[count, tokens, heads, channels]` in the order that the backend reads."""
        by_head = pages.transpose(1, 2)
        if self.format != "keys_transposed":
            return by_head
        keys, values = by_head.split([self.key_channels, self.value_channels], dim=-1)
        return torch.cat([keys.mT.flatten(2), values.flatten(2)], dim=2).view(by_head.shape)

    def _field_bytes(self, field: Field) -> int:
        section = self._layout[0][field.section]
        if field.role == "data":
            return section.channels * section.dtype.itemsize
        return section.scale_bytes if field.role == "scales" else 1


def largest(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


def to_bytes(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Values as `dtype`, clamped first: a cast alone would turn large ones into NaN or infinity."""
    if values.dtype != dtype:
        limit = min(largest(dtype), largest(torch.float32))
        values = values.float().clamp(-limit, limit)
        values = (values if dtype.is_floating_point else values.round_()).to(dtype)
    return values.contiguous().view(torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _scale_down(values: torch.Tensor, section: Section) -> tuple[torch.Tensor, torch.Tensor]:
    """The values divided by their group's scale, and the scales' bytes."""
    groups = values.nan_to_num().unflatten(-1, (-1, section.group))
    scales = (groups.abs().amax(-1) / largest(section.dtype)).clamp_(min=SMALLEST_SCALE)
    if section.scale != "fp32":
        # vLLM writes powers of two here, as some kernels keep only a scale's exponent.
        scales = scales.log2().ceil().exp2()
    if section.scale == "ue8m0":
        stored = (scales.log2().round() + 127).to(torch.uint8)
    else:
        stored = scales.contiguous().view(torch.uint8)
    return (groups / scales[..., None]).flatten(-2), stored


def _reinterpret(raw: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return raw.flatten().clone().view(dtype).view(*raw.shape[:-1], -1)
