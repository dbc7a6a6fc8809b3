"""Recording on the real scheduler and allocator, where no engine here can: split blocks, other
layouts, quantised pages, and the latest vLLM."""

import pytest
import torch

from kvfill.core.recording.reader import RecordingReader
from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.recorder import recorded_layers
from tests.support import groups as kv
from tests.support.formats import with_modules
from tests.support.recorder import Recorder
from tests.support.recordings import noise, write_recording
from tests.support.replays import receipt_of
from tests.support.rig import POISON, Rig, interface
from tests.support.tokens import prompt_of

FP8 = {"dtype": torch.uint8, "kv_quant_mode": interface.KVQuantMode.FP8_PER_TENSOR, "head_size": 16}
PROMPT = prompt_of(151)


def slots_of(rig, request, positions, index):
    """For each layer of a group and each position: the byte view of that token, or of the state."""
    group, table = rig.groups[index], rig.table(request, index)
    size = group.kernel_block_size or group.block_size
    for number, layer in enumerate(rig.layers(index)):
        if group.manager == "Mamba":
            for state in kv.states_of(group.specs[0], layer):
                yield state[table[0]].view(torch.uint8), positions[-1] + number
            continue
        for position in positions:
            block, offset = divmod(position, group.block_size)
            if not table[block]:
                continue  # As a DFlash drafter does.
            row = table[block] * (group.block_size // size) + offset // size
            yield layer.view(torch.uint8)[row, :, offset % size], position + number + index + 1


def record_positions(groups, folder, **options):
    """Each token's bytes are made from its position, in chunks of 40."""
    recorder = Recorder(groups, **options)
    recorder.rig.scheduler.max_num_scheduled_tokens = 40

    def forward(request, start, stop):
        for index in range(len(groups)):
            for slot, value in slots_of(recorder.rig, request, range(start, stop), index):
                slot.fill_(value)

    recorder.record(PROMPT, folder, forward)


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ([kv.attention(block_size=32).changed(kernel_block_size=8)], {"layout": "LBNHC"}),
        ([kv.attention(**FP8), kv.window(**FP8)], {"layout": "BLHNC", "cache_dtype": "fp8"}),
        ([kv.attention(), kv.mamba()], {}),
    ],
)
def test_what_chunks_wrote_is_what_replay_writes(groups, options, tmp_path):
    record_positions(groups, tmp_path, **options)
    rig = Rig(groups, {"strategy": {"name": "replay", "path": str(tmp_path)}}, **options)
    request = rig.add(PROMPT)
    rig.step()
    for index, group in enumerate(groups):
        positions = range(120 if group.manager == "SlidingWindow" else 0, 150)
        assert all(
            (slot == value).all() for slot, value in slots_of(rig, request, positions, index)
        )
    # The recording engine's cache was full of poison, and none of it came along.
    assert not any((slot == POISON).any() for slot, _ in slots_of(rig, request, [150, 151], 0))


WINDOWS = {
    "compressor": lambda: with_modules(kv.window(8), "CompressorBackend"),
    "dflash": lambda: kv.window(8).changed(manager="DFlashSlidingWindow"),
}


@pytest.mark.parametrize(
    "name", ["compressor", pytest.param("dflash", marks=pytest.mark.latest_only)]
)
def test_a_window_that_does_not_last_is_stored_only_at_the_end(name, tmp_path):
    groups = [kv.attention(), WINDOWS[name](), kv.window(32)]
    record_positions(groups, tmp_path)
    (file,) = RecordingReader(tmp_path).open_rank(0, verify=True)
    stored = [len(file.pages(f"model.layers.{index}0.attn")) for index in range(3)]
    assert stored == [10, 2, 3]  # all; tokens 143 to 149; and 119 to 149

    rig = Rig(groups, {"strategy": {"name": "replay", "path": str(tmp_path)}})
    request = rig.add(PROMPT)
    rig.step()
    for index, first in enumerate([0, 143, 119]):
        slots = list(slots_of(rig, request, range(first, 150), index))
        assert [bool((slot == value).all()) for slot, value in slots] == [True] * 2 * (150 - first)
    assert receipt_of(rig, request) == ("exact", 150, 0)
    assert receipt_of(rig, rig.add([*PROMPT, 7, 8])) == ("exact", 150, 2)
    assert receipt_of(rig, rig.add(PROMPT[:140])) == ("stitched", 139, 0)
    assert receipt_of(rig, rig.add(500)) == ("stitched", 499, 0)


def test_layers_that_vllm_replicates_are_stored_by_the_first_rank_alone(tmp_path):
    latent, sharded = (
        kv.mla_spec(max_tp_shards=1, head_size=32),
        kv.mla_spec(head_size=16, num_kv_heads=2),
    )
    groups = [kv.GroupDef("FullAttention", [latent, sharded]), kv.mamba()]

    def rig_of(rank, extra=None):
        parallel = {"tensor_parallel_size": 2, "rank": rank}
        return Rig(groups, extra, parallel=parallel, layout="BLHNC")

    ranks = [recorded_layers(rig_of(rank).worker._groups) for rank in (0, 1)]
    write_recording(tmp_path, [PROMPT], ranks, identity(rig_of(0).config))
    names = [set(RecordingReader(tmp_path).open_rank(rank, True)[0].tensors) for rank in (0, 1)]
    assert names[0] - names[1] == {"model.layers.00.attn"}

    rig = rig_of(1, {"strategy": {"name": "replay", "path": str(tmp_path)}})
    request = rig.add(PROMPT)
    rig.step()
    for layer, holder in zip(rig.worker._groups[0].layers, (0, 1), strict=True):
        recorded = noise(PROMPT, holder, layer.name, layer.page_format)
        assert torch.equal(layer.view[rig.table(request)], recorded)
