"""The record that each cache format keeps for one token and head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from kvfill.core.cache.numbers import E4M3, FP4, SWIZZLED_TOKENS, Section

# Recordings hold these names. docs/formats.md has each one's bytes.
FormatName = Literal[
    "plain",
    "keys_transposed",
    "per_token_head",
    "ds_mla",
    "ds_mla_nope",
    "ds_mla_v4",
    "ds_mla_v41",
    "nvfp4_ds_mla",
    "nvfp4_ds_mla_v41",
    "mxfp4_mla",
    "indexer",
    "indexer_fp4",
    "indexer_nvfp4",
    "nvfp4",
    "nvfp4_by_token",
    "nvfp4_swizzled",
    "nvfp4_by_head",
    "opaque",
]


class Field(NamedTuple):
    """Part of a record: a section's data or scales, or one byte of padding."""

    role: Literal["data", "scales", "pad"]
    section: int = 0


DATA, SCALES, PAD = Field("data"), Field("scales"), Field("pad")
DATA_2, SCALES_2 = Field("data", 1), Field("scales", 1)
NO_SCALES = torch.empty(0)


class Record(NamedTuple):
    """A page holds the first plane's fields for all of its tokens, then the next plane's."""

    sections: list[Section]
    planes: list[list[Field]]


@dataclass(frozen=True)
class Codec:
    format: FormatName
    dtype: torch.dtype
    key_channels: int
    value_channels: int = 0

    @property
    def channels(self) -> int:
        return self.key_channels + self.value_channels

    @property
    def is_elementwise(self) -> bool:
        return self.format in ("plain", "keys_transposed", "opaque")

    @property
    def tokens_per_tile(self) -> int:
        """How many consecutive tokens are encoded together."""
        swizzled = any(section.scale_order == "swizzled" for section in self._record.sections)
        return SWIZZLED_TOKENS if swizzled else 1

    @property
    def largest(self) -> float:
        """The largest magnitude that every channel can hold."""
        return min(section.largest for section in self._record.sections)

    @cached_property
    def record_bytes(self) -> list[int]:
        """The size of one record in each plane."""
        return [sum(map(self._field_bytes, plane)) for plane in self._record.planes]

    def encode(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Floats `[..., records, channels]` as bytes `[..., records, bytes]` for each plane."""
        sections, planes = self._record
        fields = {PAD: values.new_zeros((*values.shape[:-1], 1), dtype=torch.uint8)}
        parts = values.split([section.channels for section in sections], dim=-1)
        for index, (section, part) in enumerate(zip(sections, parts, strict=True)):
            fields[Field("data", index)], fields[Field("scales", index)] = section.encode(part)
        return [torch.cat([fields[field] for field in plane], dim=-1) for plane in planes]

    def decode(self, encoded: Sequence[torch.Tensor]) -> torch.Tensor:
        fields = self._fields(encoded)
        decoded = [
            section.decode(fields[Field("data", i)], fields.get(Field("scales", i), NO_SCALES))
            for i, section in enumerate(self._record.sections)
        ]
        return torch.cat(decoded, dim=-1)

    def within_one_section(self, channels: slice) -> bool:
        return self._section_of(channels) is not None

    def unscaled_at(self, channels: slice) -> tuple[torch.dtype, int] | None:
        """The type of these channels and their first byte in a record, if they have no scale."""
        found = self._section_of(channels)
        if found is None or len(self._record.planes) > 1:
            return None
        index, within = found
        section, fields = self._record.sections[index], self._record.planes[0]
        before = sum(map(self._field_bytes, fields[: fields.index(Field("data", index))]))
        start = before + within.start * section.dtype.itemsize
        return None if section.group else (section.dtype, start)

    @contextmanager
    def editing(self, encoded: Sequence[torch.Tensor], channels: slice) -> Iterator[torch.Tensor]:
        """These channels as floats. Changes reach `encoded`, and leave its other sections be."""
        found = self._section_of(channels)
        assert found is not None, "a recording's rotary rules are checked as it is opened"
        index, within = found
        section, fields = self._record.sections[index], self._fields(encoded)
        data, scales = fields[Field("data", index)], fields.get(Field("scales", index), NO_SCALES)
        if not section.group and section.dtype.itemsize > 1:
            yield data.view(section.dtype)[..., within]
            return
        values = section.decode(data, scales)
        yield values[..., within]
        for field, new in zip((data, scales), section.encode(values), strict=True):
            if field is not NO_SCALES:
                field.copy_(new)

    def unswizzle(self, encoded: list[torch.Tensor]) -> list[torch.Tensor]:
        """Give each record its own scales, where several tokens keep theirs together."""
        return self._swizzled(encoded, back=True)

    def swizzle(self, encoded: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._swizzled(encoded, back=False)

    def _swizzled(self, encoded: list[torch.Tensor], back: bool) -> list[torch.Tensor]:
        if self.tokens_per_tile == 1:
            return encoded
        return [*encoded[:-1], self._record.sections[-1].reorder(encoded[-1], back)]

    def _section_of(self, channels: slice) -> tuple[int, slice] | None:
        first = 0
        for index, section in enumerate(self._record.sections):
            if first <= channels.start and channels.stop <= first + section.channels:
                return index, slice(channels.start - first, channels.stop - first)
            first += section.channels
        return None

    def _fields(self, encoded: Sequence[torch.Tensor]) -> dict[Field, torch.Tensor]:
        fields: dict[Field, torch.Tensor] = {}
        for plane, raw in zip(self._record.planes, encoded, strict=True):
            parts = raw.split([self._field_bytes(field) for field in plane], dim=-1)
            fields.update(zip(plane, parts, strict=True))
        return fields

    @cached_property
    def _record(self) -> Record:
        dtype, channels = self.dtype, self.channels
        keys, values = self.key_channels, self.value_channels
        rotary = Section(64, torch.bfloat16)
        match self.format:
            case "plain" | "keys_transposed" | "opaque":
                return Record([Section(channels, dtype)], [[DATA]])
            case "per_token_head":
                sides = [Section(keys, dtype, keys), Section(values, dtype, values)]
                return Record(sides, [[DATA, SCALES, DATA_2, SCALES_2]])
            case "ds_mla":
                latent = Section(512, dtype, 128, "fp32_power_of_2")
                return Record([latent, rotary], [[DATA, SCALES, DATA_2]])
            case "ds_mla_nope":
                return Record([Section(512, dtype, 128, "fp32_power_of_2")], [[DATA, SCALES]])
            case "ds_mla_v4":
                latent = Section(448, dtype, 64, "ue8m0")
                return Record([latent, rotary], [[DATA, DATA_2], [SCALES, PAD]])
            case "ds_mla_v41" | "mxfp4_mla":
                return Record([Section(channels, dtype, 32, "ue8m0")], [[DATA, SCALES]])
            case "nvfp4_ds_mla":
                latent = Section(512, FP4, 16, "e4m3", "transposed")
                return Record([latent, Section(64, E4M3)], [[DATA, DATA_2, SCALES]])
            case "nvfp4_ds_mla_v41":
                return Record([Section(512, FP4, 16, "e4m3")], [[DATA, SCALES]])
            case "indexer":
                section = Section(channels, dtype, 128, "fp32_power_of_2")
                return Record([section], [[DATA], [SCALES]])
            case "indexer_fp4":
                return Record([Section(channels, FP4, 32, "ue8m0")], [[DATA], [SCALES]])
            case "indexer_nvfp4":
                return Record([Section(channels, FP4, 16, "e4m3")], [[DATA], [SCALES]])
            case "nvfp4" | "nvfp4_by_token" | "nvfp4_swizzled" | "nvfp4_by_head":
                sides = [Section(keys, FP4, 16, "e4m3"), Section(values, FP4, 16, "e4m3")]
                if self.format in ("nvfp4_swizzled", "nvfp4_by_head"):
                    sides[1] = sides[1]._replace(scale_order="swizzled")
                return Record(sides, [[DATA], [SCALES], [DATA_2], [SCALES_2]])

    def _field_bytes(self, field: Field) -> int:
        section = self._record.sections[field.section]
        return {"data": section.data_bytes, "scales": section.scale_bytes, "pad": 1}[field.role]
