"""The fit check against vLLM's real scheduler, which then runs every batch that it admits."""

import dataclasses
import random
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from kvfill.measure.backend import BatchShape, largest_passing
from kvfill.measure.engines.local.capacity import Capacity
from tests.support import groups as kv
from tests.support.rig import Rig

OWN_ENGINE = {"connector": "OwnEngineConnector", "module": "kvfill.core.vllm.own_engine"}


class Case(NamedTuple):
    kind: str
    num_blocks: int
    context: int
    output_len: int
    block_size: int = 16
    drafts: int = 0
    has_lookahead: bool = False
    is_async: bool = False
    prefills: bool = False
    budget: int = 8192
    acceptance: float = 0.5


def rig_for(case):
    aligned = case.kind == "aligned state"
    groups = [kv.attention(block_size=case.block_size)]
    if case.kind == "window":
        groups.append(kv.window(40, block_size=case.block_size))
    elif case.kind != "full":
        size, page_bytes = case.block_size if aligned else None, 64 * case.block_size
        groups.append(kv.mamba(2, aligned, case.drafts, size, page_size_padded=page_bytes))
    rig = Rig(
        groups,
        {"strategy": "prefill" if case.prefills else "random"},
        num_blocks=case.num_blocks,
        prefix_caching=aligned,
        lookahead=case.drafts * case.has_lookahead,
        async_scheduling=case.is_async,
        with_worker=False,
        **OWN_ENGINE,
    )
    rig.config.scheduler_config.async_scheduling = rig.scheduler.defer_block_free = case.is_async
    rig.scheduler.num_spec_tokens = case.drafts
    rig.scheduler.max_num_scheduled_tokens = case.budget
    return rig


def room_in(rig, case):
    capacity = Capacity(rig.scheduler)

    def limit_at(batch):
        shape = BatchShape({case.context: batch}, case.output_len, case.prefills)
        return capacity.exceeded_limit(shape)

    largest = largest_passing(lambda batch: not limit_at(batch), 1000)
    return largest, limit_at(largest + 1)


def is_held_back(rig, case, batch):
    """Whether a request is preempted or denied blocks, as the engine core's loop runs them."""
    scheduler, manager, draw = rig.scheduler, rig.scheduler.kv_cache_manager, random.Random(0)
    allocate, denied = manager.allocate_slots, []

    def watched(*args, **kwargs):
        blocks = allocate(*args, **kwargs)
        if blocks is None:
            denied.append(args[0])
        return blocks

    def sampled(step, name):
        drafts = step.scheduled_spec_decode_tokens.get(name, ())
        return [7] * (1 + sum(draw.random() < case.acceptance for _ in drafts))

    manager.allocate_slots = watched
    requests = [rig.add(case.context, case.output_len) for _ in range(batch)]
    in_flight = deque()
    for _ in range(5000):
        if denied or not (scheduler.has_requests() or in_flight):
            return bool(denied) or any(request.num_preemptions for request in requests)
        if scheduler.has_requests():
            step = scheduler.schedule()
            names = list(step.num_scheduled_tokens)
            chunks = {name for name in names if scheduler.requests[name].is_prefill_chunk}
            in_flight.append((step, {n: [] if n in chunks else sampled(step, n) for n in names}))
            if len(in_flight) < rig.config.max_concurrent_batches:
                continue
        step, tokens = in_flight.popleft()
        scheduler.update_from_output(step, model_output(tokens))
        if case.drafts and not case.is_async:
            scheduler.update_draft_token_ids(
                DraftTokenIds(list(tokens), [[7] * case.drafts for _ in tokens])
            )
    raise AssertionError("the requests never finished")


def model_output(tokens):
    fields = {
        "req_ids": list(tokens),
        "req_id_to_index": {name: index for index, name in enumerate(tokens)},
        "sampled_token_ids": list(tokens.values()),
    }
    known = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
    return ModelRunnerOutput(**{key: fields[key] for key in fields.keys() & known})


EAGLE = Case("full", 9, 52, 10, block_size=32, drafts=2, has_lookahead=True, acceptance=0)
ALIGNED_MAMBA = Case("aligned state", 40, 192, 80, block_size=128)
CASES = st.builds(
    Case,
    kind=st.sampled_from(["full", "window", "state", "aligned state"]),
    num_blocks=st.integers(4, 120),
    context=st.integers(2, 200),
    output_len=st.integers(2, 50),
    block_size=st.sampled_from([16, 32]),
    drafts=st.integers(0, 4),
    has_lookahead=st.booleans(),
    is_async=st.booleans(),
    prefills=st.booleans(),
    budget=st.sampled_from([48, 100, 8192]),
    acceptance=st.sampled_from([0, 0.5, 1]),
)


@settings(max_examples=200)
@given(CASES)
@example(EAGLE)
@example(ALIGNED_MAMBA)
def test_a_batch_that_is_admitted_is_never_preempted(case):
    rig = rig_for(case)
    largest, _ = room_in(rig, case)
    assert rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == case.num_blocks - 1
    assert not is_held_back(rig, case, largest)


@settings(max_examples=40)
@given(st.integers(4, 60), st.integers(2, 200), st.integers(2, 50), st.booleans())
def test_with_full_attention_one_more_does_not_fit(blocks, context, output_len, is_async):
    case = Case("full", blocks, context, output_len, is_async=is_async)
    rig = rig_for(case)
    largest, limit = room_in(rig, case)
    assert limit == "the KV cache"
    assert is_held_back(rig, case, largest + 1)


@pytest.mark.parametrize(("case", "fits", "too_many"), [(EAGLE, 2, 4), (ALIGNED_MAMBA, 7, 8)])
def test_lookahead_and_a_second_state_block_are_counted(case, fits, too_many):
    rig = rig_for(case)
    assert room_in(rig, case) == (fits, "the KV cache")
    assert is_held_back(rig, case, too_many)


def test_each_limit_is_named():
    case = Case("full", 2000, 2, 2, drafts=3)
    rig = rig_for(case)
    assert room_in(rig, case) == (256, "--max-num-seqs")
    rig.scheduler.max_num_active_reqs = 30
    assert room_in(rig, case) == (30, "--max-num-active-seqs")
    rig.scheduler.max_num_scheduled_tokens = 83
    assert room_in(rig, case) == (20, "--max-num-scheduled-tokens")
    rig.config.scheduler_config.max_num_batched_tokens = 83
    assert room_in(rig, case) == (20, "--max-num-batched-tokens")
