"""kvfill's filler for a workload. Each function returns a step, and its writer."""

import numpy as np
import torch

from kvfill.core.cache.codec import Codec
from kvfill.core.cache.page_format import PageFormat
from kvfill.core.cache.resolver import CacheLayer, Group, ResolvedGroup
from kvfill.core.config import build_strategy
from kvfill.core.fill.filler import Filler
from kvfill.core.fill.plan import PlanBuilder
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.manifest import StoredLayer
from kvfill.core.recording.page_file import PageFileWriter, prompt_id, token_bytes
from kvfill.core.recording.rotary import RotaryLayers
from kvfill.core.starter.openings import STARTER_PASSAGE_TOKENS, STARTER_PASSAGES
from kvfill.plugins import Cache, Request
from kvfill.plugins.checks import ask_offer


def describe(workload):
    shape, resolved = workload.shape, []
    for index, (_, views) in enumerate(workload.groups):
        span = None if index else shape.block_size
        layers = []
        for number, view in enumerate(views):
            if index:
                page, dtype = shape.states[number % len(shape.states)]
                codec = Codec("plain", dtype, int(np.prod(page)))
            else:
                page = shape.block_size, shape.heads, shape.channels
                codec = Codec("plain", torch.bfloat16, shape.key_channels, shape.value_channels)
            page_format = PageFormat.of(
                codec,
                kind="state" if index else "attention",
                shape=list(page),
                page_shape=list(view.shape[1:]),
                kernel_block_size=span,
                tokens_per_page=span,
            )
            layers.append(CacheLayer(f"group{index}.{number}", page_format, view))
        sizes = shape.block_size, shape.block_size, workload.num_blocks
        resolved.append(ResolvedGroup(Group(index, "state" if index else "full", *sizes), layers))
    return resolved


def prompts_of(workload):
    length = workload.groups[0][0].shape[1] * workload.shape.block_size + 1
    return [[request] * length for request in range(workload.requests)]


def record_passages(workload, folder):
    """As large as a starter recording. MLA's keys end in 64 rotary channels."""
    passages = [[1000 + number] * STARTER_PASSAGE_TOKENS for number in range(STARTER_PASSAGES)]
    shape = workload.shape
    channels = shape.key_channels if shape.value_channels else 64
    rule = RotaryLayers(
        frequencies=[1e4 ** (-pair / channels) for pair in range(0, channels, 2)],
        pairing="halves" if shape.value_channels else "neighbours",
        first_channel=shape.key_channels - channels,
        layers=[layer.name for layer in describe(workload)[0].layers],
    )
    record(workload, folder, passages, [rule])


def record(workload, folder, prompts=None, rules=()):
    """A recording of the workload's prompts, with random numbers for pages."""
    layers = {
        layer.name: StoredLayer(**layer.page_format.model_dump())
        for group in describe(workload)
        for layer in group.layers
    }
    prompts = prompts or prompts_of(workload)
    most = max(layer.bytes_for(len(prompts[0])) for layer in layers.values())
    noise = torch.randn(most // 2, dtype=torch.bfloat16).view(torch.uint8)
    with RecordingFolder(folder) as recording:
        recording.begin({}, {}, [layers])
        recording.set_rotary_rules(list(rules))
        for prompt in prompts:
            file = PageFileWriter(recording.staging, 0, layers, prompt)
            for name, layer in layers.items():
                file.write(
                    name, 0, noise[: layer.bytes_for(len(prompt))].view(-1, *layer.page_shape)
                )
            recording.add(prompt_id(token_bytes(prompt)), len(prompt), [file.finish()])


def start(workload, choice, spare=None):
    strategy, groups = build_strategy(choice), describe(workload)
    strategy.start_scheduler()
    cache = Cache(layers=[each.layer for group in groups for each in group.layers])
    filler, plan = Filler(strategy, groups, cache, spare), PlanBuilder()
    for request, prompt in enumerate(prompts_of(workload)):
        offer = ask_offer(strategy, Request(prompt=prompt))
        for group, (blocks, _) in zip(groups, workload.groups, strict=True):
            block_ids = blocks[request].numpy().astype(np.int32)
            plan.add(group.group, 0, block_ids, offer)
    plans = plan.take()
    return lambda: filler.fill(plans), filler.writer
