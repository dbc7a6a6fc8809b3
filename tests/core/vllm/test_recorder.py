"""Recording on the real scheduler and allocator, where no engine here can: split blocks, other
layouts, quantised pages, and the latest vLLM."""

import pytest
import torch

from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.page_file import prompt_id, token_bytes
from tests.support import groups as kv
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
            row = table[block] * (group.block_size // size) + offset // size
            yield layer.view(torch.uint8)[row, :, offset % size], position + number + index + 1


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ([kv.attention(block_size=32).changed(kernel_block_size=8)], {"layout": "LBNHC"}),
        ([kv.attention(**FP8), kv.window(**FP8)], {"layout": "BLHNC", "cache_dtype": "fp8"}),
        ([kv.attention(), kv.mamba()], {}),
    ],
)
def test_what_chunks_wrote_is_what_replay_writes(groups, options, tmp_path):
    offline = {"connector": "OfflineConnector", "module": "kvfill.core.vllm.offline"}
    rig = Rig(groups, {"strategy": "prefill"}, **offline, **options)
    rig.scheduler.max_num_scheduled_tokens = 40
    rig.scheduler.connector.is_recording = True
    with RecordingFolder(tmp_path) as folder:
        identity, layers = rig.worker.describe_cache()
        folder.begin({}, identity, [layers])
        rig.worker.begin_prompt(folder.staging, PROMPT)
        request = rig.add(PROMPT[:-1], max_tokens=1)
        for start in range(0, 150, 40):
            output = rig.start_step()
            for index in range(len(groups)):
                for slot, value in slots_of(
                    rig, request, range(start, min(start + 40, 150)), index
                ):
                    slot.fill_(value)
            rig.finish_step(output)
        folder.add(prompt_id(token_bytes(PROMPT)), len(PROMPT), [rig.worker.finish_prompt()])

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
