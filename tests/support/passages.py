"""Recordings of a one-layer "model", whose KV depends only on a token and its position."""

import functools
import itertools
from typing import NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.page_file import PageFileWriter, prompt_id, token_bytes
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.core.recording.rotary_fit import frequencies_of
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.recorder import recorded_layers
from tests.support.recordings import noise
from tests.support.rig import Rig, make_config
from tests.support.stitched import passages_of


@functools.cache
def vllm_rope(channels, neox=True, dtype=torch.float32, **parameters):
    with set_current_vllm_config(make_config()):
        return get_rope(
            channels, 1 << 14, is_neox_style=neox, rope_parameters=parameters, dtype=dtype
        )


class Toy(NamedTuple):
    """The last half of each key is rotary, or its last 64 channels. vLLM does the rotating."""

    page: object
    neox: bool = True

    @property
    def rotary(self):
        keys = self.page.key_channels
        return slice(keys - min(64, keys // 2), keys)

    @property
    def rope(self):
        return vllm_rope(self.rotary.stop - self.rotary.start, self.neox)

    def values(self, tokens, positions):
        """`[tokens, heads, channels]`."""
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(512, *self.page.shape[1:], generator=generator)[tokens]
        keys = values[..., self.rotary].contiguous()
        values[..., self.rotary] = self.rope.forward_native(torch.tensor(positions), keys, keys)[1]
        return values

    def pages(self, prompt):
        page = self.page
        positions = range(0, len(prompt) - page.tokens_per_slot, page.tokens_per_slot)
        values = self.values([prompt[at] for at in positions], positions)
        slots = page.pages_for(len(prompt)) * page.shape[0]
        values = torch.cat([values, values.new_zeros(slots - len(values), *page.shape[1:])])
        return page.pages_of(page.codec.encode(values.transpose(0, 1)))

    def rule(self, layers):
        return RotaryLayers(
            frequencies=frequencies_of(self.rope.cos_sin_cache),
            pairing="halves" if self.neox else "neighbours",
            first_channel=self.rotary.start,
            layers=layers,
        )


class Stitched:
    """A recording of passages for some groups, and rigs that stitch it."""

    def __init__(self, folder, groups, passages, neox=True, with_rules=True, **rig):
        self._folder, self._groups, self._rig = folder, groups, rig
        recorder = Rig(groups, **rig)
        self.layers = layers = recorded_layers(recorder.worker._groups)
        self.toys = {n: Toy(one, neox) for n, one in layers.items() if one.has_movable_tokens}
        with RecordingFolder(folder) as recording:
            recording.begin({"model": "toy"}, identity(recorder.config), [layers])
            if with_rules:
                alike = itertools.groupby(self.toys, self.toys.get)
                recording.set_rotary_rules([toy.rule(list(names)) for toy, names in alike])
            for passage in passages:
                file = PageFileWriter(recording.staging, 0, layers, passage)
                for name, layer in layers.items():
                    toy = self.toys.get(name)
                    file.write(
                        name, 0, toy.pages(passage) if toy else noise(passage, 0, name, layer)
                    )
                recording.add(prompt_id(token_bytes(passage)), len(passage), [file.finish()])

    def rig(self, num_blocks=160, on_preempt="recompute", **options):
        built_in = {} if "name" in options else {"name": "replay", "on_miss": "stitch"}
        choice = {"path": str(self._folder), **built_in, **options}
        extra = {"strategy": choice, "on_preempt": on_preempt}
        return Rig(self._groups, extra, num_blocks=num_blocks, **self._rig)

    def prompts(self, *lengths, **options):
        return passages_of(self._folder, lengths, **options)

    def toy(self, group=0):
        return self.toys[f"model.layers.{group}1.attn"]
