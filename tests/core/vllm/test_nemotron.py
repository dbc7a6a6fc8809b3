"""Nemotron Shortcut's sparse attention, whose kernels read pages of 64 inside a packed block."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

from kvfill.core.recording.manifest import Manifest
from kvfill.plugins import Layer
from tests.support import formats, readers
from tests.support import groups as kv
from tests.support.modules import Module, backend, customized
from tests.support.plugins import pattern
from tests.support.recorder import Recorder
from tests.support.rig import Rig, interface
from tests.support.tokens import prompt_of

pytestmark = [
    pytest.mark.latest_only,
    pytest.mark.skipif(not kv.PLANS_WHOLE_MODEL, reason="the cache has this layout from vLLM 0.36"),
]
FOLDER = "models/nemotron_shortcut/nvidia/sdsa"
KEY_BYTES = {"nvfp4": 72, "bf16": 256}
PROMPT = prompt_of(257)


def group_of(indexer):
    names = vars(interface) | {"fields": dataclasses.fields, "Self": None}
    wanted = "SelfAddressed", "SdsaCoreSpec", "SdsaIndexerSpec"
    sdsa_cache = SimpleNamespace(**readers.vllms_own(f"{FOLDER}/sdsa_cache.py", wanted, names))
    kernels = backend("NEMOTRON_SHORTCUT_SDSA", 64), backend("NEMOTRON_SHORTCUT_SDSA_INDEXER", 64)
    core = kv.attention(
        **formats.quantized("nvfp4"),
        **{"block_size": 128, "num_kv_heads": 1, "head_size": 256, "state_content_bytes": 288},
    )
    keys = formats.indexer(KEY_BYTES[indexer], block_size=128)
    specs = (
        sdsa_cache.SdsaCoreSpec.from_spec(core.specs[0]),
        sdsa_cache.SdsaIndexerSpec.from_spec(keys.specs[0]),
    )
    specs = list(map(customized, specs, kernels))
    return kv.GroupDef("FullAttention", specs, modules=list(map(Module, kernels)))


OPTIONS = {"cache_dtype": "nvfp4", "layout": "BLHNC", "num_blocks": 6}


def kernel_pages(rig, request, layer):
    table = torch.tensor([rig.table(request)[:2]]).int()
    rows = rig.attention_groups[0][layer].map_to_kernel_block_table(table)[0].tolist()
    return rig.groups[0].modules[layer].kv_cache[rows]


def read_core(pages):
    """Cut as the backend's `forward` cuts a page."""
    sides = pages.view(len(pages), 2, 64, -1).chunk(2, dim=1)
    (keys, key_scales), (values, value_scales) = map(readers.nvfp4_split_data_scale, sides)
    parts = (part.view(torch.uint8) for part in (keys, values, key_scales, value_scales))
    return readers.nvfp4_sides(*parts, swizzled=True)


def read_keys(pages, indexer):
    names = readers.vllms_own(f"{FOLDER}/prefill.py", ("PAGE", "INDEXER_FORMATS", "indexer_pages"))
    keys, scales = names["indexer_pages"](pages, indexer)
    if scales is None:
        return keys.float()
    return readers.dequantize_nvfp4(keys[:, None], scales.view(torch.uint8)[:, None])


@pytest.mark.parametrize("indexer", KEY_BYTES)
def test_each_value_lands_where_the_kernels_read_it(indexer, log):
    rig = Rig([group_of(indexer)], {"strategy": "tests.support.plugins:Patterned"}, **OPTIONS)
    request = rig.add(PROMPT)
    rig.step()
    found = (
        read_core(kernel_pages(rig, request, 0)),
        read_keys(kernel_pages(rig, request, 1), indexer),
    )
    for values, channels in zip(found, (512, 128), strict=True):
        page = pattern(Layer(name="", kind="mla", shape=(128, 1, channels), dtype=torch.float32))
        expected = torch.stack([page, 2 * page])
        limit = formats.NVFP4_ERROR * expected.abs().amax(-1, keepdim=True)
        assert ((values.reshape(expected.shape) - expected).abs() <= limit).all()
    assert not [line for line in log if "no codec" in line]


def test_a_recording_that_knew_no_codec_for_a_layer_still_replays(tmp_path):
    recorder = Recorder([group_of("nvfp4")], **OPTIONS)

    def forward(request, start, stop):
        for layer in recorder.rig.layers():
            layer[recorder.rig.table(request)] = 7

    recorder.record(PROMPT, tmp_path, forward)
    content = json.loads((tmp_path / "manifest.json").read_bytes())
    del content["checksum"]
    for layer in content["ranks"][0].values():
        size = layer["page_shape"][2]
        layer.update(format="opaque", dtype="uint8", key_channels=size, value_channels=0)
        layer.update(shape=[128, 1, size], keeps_order=True)
    (tmp_path / "manifest.json").write_bytes(Manifest(**content).to_json())
    rig = Rig(
        [group_of("nvfp4")], {"strategy": {"name": "replay", "path": str(tmp_path)}}, **OPTIONS
    )
    request = rig.add(PROMPT)
    rig.step()
    assert all((kernel_pages(rig, request, layer) == 7).all() for layer in (0, 1))
