"""The cache is held as a real decode instance holds it."""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector import utils

from kvfill.core.vllm.connector import KVFillConnector
from tests.support import groups as kv
from tests.support.replays import replay_on_rig
from tests.support.rig import Rig, make_config
from tests.support.tokens import prompt_of

PREFIX = prompt_of(1024)


def hybrid(*more, extra=None):
    groups = [kv.attention(), kv.mamba(aligned=True), *more]
    return Rig(groups, extra, prefix_caching=True, num_blocks=700)


def test_requests_of_a_mamba_hybrid_share_their_prefix():
    rig = hybrid()
    requests = [rig.add(PREFIX + prompt_of(100, seed + 1)) for seed in range(8)]
    assert set(rig.step().num_scheduled_tokens.values()) == {1}
    held = [{b for request in requests for b in rig.table(request, g) if b} for g in (0, 1)]
    # 64 blocks of the prefix, and for each request 7 more and a state: 128, as under NIXL.
    assert list(map(len, held)) == [64 + 8 * 7, 8]
    rig.assert_wrote(dict(enumerate(held)))


def test_a_hit_of_all_but_the_last_token_is_still_filled():
    rig = hybrid()
    first = rig.add(PREFIX + prompt_of(100, 1))
    rig.step()
    rig.poison()
    second = rig.add([*PREFIX, 5])
    assert rig.step().num_scheduled_tokens[second.request_id] == 1
    assert rig.table(second)[:63] == rig.table(first)[:63]
    rig.assert_wrote({0: rig.table(second)[63:64], 1: [b for b in rig.table(second, 1) if b]})
    rig.run()
    receipt = rig.receipts[second.request_id]
    assert (receipt["tokens_filled"], receipt["tokens_computed"]) == (16, 0)


@pytest.mark.parametrize("strategy", ["constant", "tests.support.plugins:Half"])
@pytest.mark.parametrize("shared", [48, 400, 512, 1024])
def test_a_receipt_owns_up_to_all_that_a_hybrid_computes(shared, strategy):
    rig = hybrid(extra={"strategy": strategy})
    rig.add(PREFIX * 2 + [5])
    rig.step()
    request = rig.add(PREFIX[:shared] + prompt_of(1025 - shared, 1), max_tokens=1)
    computed = 0
    while not request.is_finished():
        computed += rig.step().num_scheduled_tokens.get(request.request_id, 0)
    assert rig.receipts[request.request_id]["tokens_computed"] == computed - 1


def test_a_window_that_lacks_the_prefix_is_written_whole():
    rig = hybrid(kv.window(64))
    rig.add(PREFIX + prompt_of(200, 1))
    rig.step()
    rig.poison()
    request = rig.add(PREFIX + prompt_of(10, 2))
    assert rig.step().num_scheduled_tokens[request.request_id] == 1
    window = [block for block in rig.table(request, 2) if block]
    assert len(window) == 5
    assert (rig.layers(2)[0][window] == torch.tensor(0.015).bfloat16()).all()


@pytest.mark.latest_only
@pytest.mark.parametrize(
    ("extra", "is_canonical"),
    [
        ({}, True),
        ({"strategy": "random", "startup_fill": True}, True),
        ({"strategy": "tests.support.plugins:Patterned"}, True),
        ({"strategy": "none"}, False),
    ],
)
def test_fast_paths_stay_on_where_whole_finite_pages_are_written(extra, is_canonical):
    assert utils.kv_connector_may_load_foreign_kv(make_config(extra)) != is_canonical


@pytest.mark.latest_only
def test_a_recording_is_canonical_and_a_plugins_own_bytes_are_not(tmp_path, monkeypatch):
    from kvfill.plugins import RawStrategy

    raw = type("Raw", (RawStrategy,), {"name": "raw"})
    monkeypatch.setattr("tests.support.plugins.Raw", raw, raising=False)
    extras = replay_on_rig(tmp_path, prompts=[PREFIX]), {"strategy": "tests.support.plugins:Raw"}
    transfers = [make_config(extra).kv_transfer_config for extra in extras]
    assert list(map(KVFillConnector.only_restores_canonical_kv, transfers)) == [True, False]


@pytest.mark.latest_only
def test_a_group_of_an_unknown_kind_is_warned_of(log, monkeypatch):
    new = type("NewManager", (kv.managers.FullAttentionManager,), {})
    monkeypatch.setattr(kv.managers, "NewManager", new, raising=False)
    Rig([kv.attention(), kv.window(), kv.ring(), kv.mamba(), kv.attention("New")])
    (warning,) = (line for line in log if "does not know" in line)
    assert warning.startswith("WARNING kvfill: KV group 4 has a NewManager")
