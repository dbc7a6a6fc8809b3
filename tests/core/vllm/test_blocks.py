"""The right bytes, on the real scheduler and the real allocator's tensors."""

import numpy as np
import pytest
import torch

from kvfill.core.cache.resolver import NULL_BLOCK
from kvfill.core.fill.plan import GroupPlan
from kvfill.core.vllm.scheduler import FillMetadata
from kvfill.errors import KVFillError
from tests.support import groups as kv
from tests.support.rig import LAYOUTS, Rig
from tests.support.tokens import prompt_of


def fill_blocks(rig, blocks_by_group):
    plans = [
        GroupPlan(
            group,
            np.array(blocks, np.int32),
            np.arange(len(blocks), dtype=np.int32),
            np.array([0]),
            np.array([len(blocks)]),
        )
        for group, blocks in blocks_by_group.items()
    ]
    rig.worker.bind_connector_metadata(FillMetadata(plans))
    rig.worker.start_load_kv(None)


def is_default_value(tensor):
    return bool((tensor == torch.tensor(0.015).to(tensor.dtype)).all())


@pytest.mark.parametrize(
    ("tokens", "blocks"), [(1, 0), (2, 1), (17, 1), (18, 2), (40, 3), (48, 3), (49, 3), (320, 20)]
)
def test_all_but_the_last_token_are_filled_once(tokens, blocks):
    rig = Rig()
    request = rig.add(tokens)
    assert rig.step().num_scheduled_tokens == {request.request_id: 1}
    rig.assert_wrote({0: rig.table(request)[:blocks]})
    assert is_default_value(rig.pages(request, blocks))
    rig.poison()
    rig.step()
    rig.assert_wrote({})


def test_requests_in_a_row_each_get_their_own_blocks():
    rig = Rig()
    for tokens, blocks in [(33, 2), (100, 7), (20, 2)]:
        rig.poison()
        request = rig.add(tokens)
        rig.step()
        rig.assert_wrote({0: rig.table(request)[:blocks]})


def test_split_blocks_fill_their_kernel_rows():
    rig = Rig([kv.attention(block_size=64).changed(kernel_block_size=16)])
    request = rig.add(128)
    rig.step()
    assert rig.table(request) == [1, 2]
    for layer in rig.layers():
        assert (~layer.isnan()).flatten(1).any(1).nonzero().flatten().tolist() == list(range(4, 12))
        assert is_default_value(layer[4:12])


@pytest.mark.parametrize(
    ("layout", "kernel_block_size", "padded", "storage_per_layer"),
    [
        *((layout, 32, None, False) for layout in LAYOUTS),
        *((layout, 32, 2560, False) for layout in ("LBHNC", "LBNHC", "BLHNC", "BLNHC")),
        *(
            (layout, k, None, own)
            for layout in ("LBHNC", "LBNHC")
            for k in (8, 32)
            for own in (0, 1)
        ),
        *([("LBHNC", 8, 2560, False)] if kv.GROUPS_NAME_MANAGERS else []),
    ],
)
def test_exactly_the_requests_pages_are_written(
    layout, kernel_block_size, padded, storage_per_layer
):
    group = kv.attention(layers=3, block_size=32, page_size_padded=padded)
    rig = Rig(
        [group.changed(kernel_block_size=kernel_block_size)],
        layout=layout,
        storage_per_layer=storage_per_layer,
    )
    first, second = rig.add(70), rig.add(33)
    rig.step()
    rig.assert_wrote({0: rig.table(first) + rig.table(second)[:1]})


@pytest.mark.parametrize("block", [64, 10_000, -1])
def test_a_block_out_of_range_is_an_error_before_any_write(block):
    rig = Rig([kv.attention(), kv.window()])
    with pytest.raises(KVFillError, match=f"block ID {block} is out of range"):
        fill_blocks(rig, {0: [1], 1: [2, block]})
    rig.assert_wrote({})


def test_groups_over_the_same_memory_write_only_their_own_blocks():
    rig = Rig([kv.attention(), kv.attention(head_size=4, dtype=torch.float32)])
    assert rig.layers(0)[0].data_ptr() == rig.layers(1)[0].data_ptr()
    fill_blocks(rig, {0: [1], 1: [5]})
    rig.assert_wrote({0: [1], 1: [5]})
    assert is_default_value(rig.layers(0)[0][1])
    assert is_default_value(rig.layers(1)[0][5])


def test_blocks_shared_through_the_prefix_cache_are_untouched():
    rig = Rig(prefix_caching=True)
    first = rig.add(prompt_of(50))
    rig.step()
    rig.poison()
    second = rig.add(prompt_of(50)[:40] + prompt_of(60, seed=1))
    rig.step()
    assert rig.table(second)[:2] == rig.table(first)[:2]
    rig.assert_wrote({0: rig.table(second)[2:7]})


def test_lookahead_blocks_are_not_filled():
    rig = Rig(lookahead=40)
    request = rig.add(32)
    rig.step()
    assert len(rig.table(request)) == 5
    rig.assert_wrote({0: rig.table(request)[:2]})


def test_a_sliding_window_fills_live_blocks_and_never_the_null_block():
    rig = Rig([kv.attention(), kv.window(32)])
    request = rig.add(200)
    rig.step()
    assert rig.scheduler.kv_cache_manager.block_pool.null_block.block_id == NULL_BLOCK
    assert rig.table(request, 1)[:10] == [NULL_BLOCK] * 10
    rig.assert_wrote({0: rig.table(request), 1: rig.table(request, 1)[10:]})


@pytest.mark.parametrize("speculative", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("tokens", [32, 33, 34])
def test_each_recurrent_state_gets_values_in_its_own_dtype(tokens, aligned, speculative):
    state = kv.mamba(aligned=aligned, speculative=speculative)
    rig = Rig([kv.attention(), state], prefix_caching=aligned)
    rig.add(40, max_tokens=20)
    rig.step()
    rig.poison()
    request = rig.add(tokens)
    rig.step()
    live = [block for block in rig.table(request, 1) if block != NULL_BLOCK]
    assert len(live) == 1 + speculative + (aligned and tokens == 33)
    rig.assert_wrote({0: rig.table(request)[: -(-(tokens - 1) // 16)], 1: live})
    for layer in rig.layers(1):
        states = kv.states_of(state.specs[0], layer)
        assert [each.dtype for each in states] == [torch.bfloat16, torch.float32]
        assert all(is_default_value(each[live]) for each in states)


def test_mla_and_draft_layers_of_other_shapes_are_filled():
    draft = kv.mla_spec(head_size=64)
    rig = Rig([kv.GroupDef("FullAttention", [kv.mla_spec(), kv.mla_spec(), draft])], layout="BLHNC")
    request = rig.add(40)
    rig.step()
    rig.assert_wrote({0: rig.table(request)})


def test_a_layer_that_shares_kv_is_written_once():
    rig = Rig()
    group = rig.kv_cache_config.kv_cache_groups[0]
    owner, sharer = group.layer_names[0], "model.layers.9.attn"
    if kv.GROUPS_NAME_MANAGERS:
        group.kv_cache_specs[sharer] = group.kv_cache_specs[owner]
    else:
        group.layer_names.append(sharer)
    rig.worker.register_kv_caches(rig.caches | {sharer: rig.caches[owner]})
    rig.add(48)
    rig.step()
    assert rig.metrics["bytes_written"] == 2 * 3 * 1024


def test_a_circular_buffer_gets_zeros_at_any_length(log):
    rig = Rig([kv.attention(), kv.ring()])
    request = rig.add(500)
    rig.step()
    rig.assert_wrote({0: rig.table(request), 1: rig.table(request, 1)})
    assert not rig.pages(request, 1, group=1).any()
    assert "zeros (circular buffer)" in "".join(log)


@pytest.mark.parametrize("tokens", [2, 17, 400])
def test_a_group_that_opts_out_of_transfer_is_skipped(tokens, log):
    rig = Rig([kv.window().changed(options={"enable_kv_transfer": False}), kv.attention()])
    request = rig.add(tokens)
    rig.step()
    rig.assert_wrote({1: rig.table(request, 1)[: -(-(tokens - 1) // 16)]})
    assert "opts out of KV transfer" in "".join(log)


def test_a_group_with_fewer_blocks_than_the_context_is_skipped(log):
    rig = Rig([kv.attention(), kv.attention()])
    request, manager = rig.request(100), rig.scheduler.kv_cache_manager
    connector = rig.scheduler.connector
    assert connector.get_num_new_matched_tokens(request, 0) == (99, False)
    manager.allocate_slots(request, 1, num_external_computed_tokens=99)
    whole, other = manager.get_blocks(request.request_id).blocks
    connector.update_state_after_alloc(
        request, manager.create_kv_cache_blocks((other[:1], whole)), 99
    )
    rig.step()
    rig.assert_wrote({1: [block.block_id for block in whole]})
    assert "KV group 0 holds fewer blocks than the context" in "".join(log)


def test_a_group_that_is_empty_on_this_stage_shifts_no_index(log):
    rig = Rig([kv.window().changed(on_this_worker=False), kv.attention()])
    request = rig.add(100)
    rig.step()
    rig.assert_wrote({1: rig.table(request, 1)})
    assert "no layer on this worker" in "".join(log)


def test_an_encoder_only_group_shifts_no_index():
    rig = Rig([kv.attention(block_size=64).changed(kernel_block_size=16)])
    # The runner adds such layers to its own config, and allocates nothing for them.
    encoder = kv.attention("FullAttention" if kv.GROUPS_NAME_MANAGERS else "EncoderOnlyAttention")
    rig.kv_cache_config.kv_cache_groups.insert(0, encoder.build(7))
    rig.worker.register_kv_caches(rig.caches)
    fill_blocks(rig, {0: [3], 1: [1]})
    del rig.kv_cache_config.kv_cache_groups[0]
    rig.assert_wrote({0: [1]})


def test_decode_context_parallel_blocks_span_more_tokens():
    rig = Rig(parallel={"decode_context_parallel_size": 2, "tensor_parallel_size": 2})
    request = rig.add(32)
    rig.step()
    assert len(rig.table(request)) == 1
    rig.assert_wrote({0: rig.table(request)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensor: tensor[:-1], "has 255 pages, too few for 64 blocks of 4"),
        (lambda tensor: tensor[:, :, :12], "has pages of 12 slots, in blocks of 64"),
        (lambda tensor: tensor[:128].repeat(1, 1, 2, 1), "2 pages a block and .* 4 pages a block"),
        (lambda tensor: None, "no cache tensor for model.layers.00.attn"),
    ],
)
def test_tensors_that_do_not_add_up_stop_the_start(damage, message):
    rig = Rig([kv.attention(block_size=64).changed(kernel_block_size=16)])
    name = next(iter(rig.caches))
    with pytest.raises(KVFillError, match=message):
        rig.worker.register_kv_caches(rig.caches | {name: damage(rig.caches[name])})


def test_the_start_up_table_says_what_will_be_written(log):
    attention = kv.attention(block_size=32).changed(kernel_block_size=16)
    Rig([attention, kv.mamba(page_size_padded=2048)], {"strategy": "random"})
    table = next(line for line in log if "KV groups" in line).splitlines()[1:]
    assert [line.split() for line in table] == [
        ["group", "kind", "layers", "block", "kernel", "block", "dtype", "writes"],
        ["0", "attention", "2", "32", "16", "bfloat16", "random"],
        ["1", "state", "2", "262144", "262144", "bfloat16", "random"],
        ["1", "state", "2", "262144", "262144", "float32", "random"],
    ]
