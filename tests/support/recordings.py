"""Recordings of seeded noise, written by the real writer."""

import json

import torch

from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.format_1 import NOT_IN_FORMAT_1
from kvfill.core.recording.manifest import Manifest, StoredLayer
from kvfill.core.recording.page_file import PageFileWriter, prompt_id, token_bytes


def layer_record(page_bytes=64, tokens_per_page=16):
    return {
        "kind": "attention" if tokens_per_page else "state",
        "shape": [1, 1, page_bytes],
        "page_shape": [1, 1, page_bytes],
        "dtype": "uint8",
        "format": "opaque",
        "key_channels": page_bytes,
        "value_channels": 0,
        "tokens_per_page": tokens_per_page or None,
    }


def noise(prompt, rank, name, layer):
    """The pages that `write_recording` gives this prompt. No byte is the rig's poison."""
    seed = sum(prompt) * 1000 + sum(name.encode()) + rank
    shape = layer.pages_for(len(prompt)), *layer.page_shape
    return torch.randint(
        255, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )


def write_recording(folder, prompts, ranks=None, identity=None):
    ranks = [
        {name: StoredLayer.model_validate(layer) for name, layer in layers.items()}
        for layers in ranks or [{"layer": layer_record()}]
    ]
    with RecordingFolder(folder) as recording:
        identity = {"tensor_parallel_size": len(ranks)} | (identity or {})
        recording.begin({"model": "noise"}, identity, ranks)
        for prompt in prompts:
            files = []
            for rank, layers in enumerate(ranks):
                file = PageFileWriter(recording.staging, rank, layers, prompt)
                for name, layer in layers.items():
                    file.write(name, 0, noise(prompt, rank, name, layer))
                files.append(file.finish())
            recording.add(prompt_id(token_bytes(prompt)), len(prompt), files)
    return folder


def rewrite_as_format_1(folder, changes):
    """Describe a recording's layers as format 1 did: with these changes, and no later field."""
    content = json.loads((folder / "manifest.json").read_bytes())
    del content["checksum"]
    content["valid_for"] = {
        k: v for k, v in content["valid_for"].items() if k not in NOT_IN_FORMAT_1
    }
    for layer in (layer for rank in content["ranks"] for layer in rank.values()):
        for field in (
            "kernel_pages",
            "kernel_page_padding",
            "keeps_order",
            "stored_in_rank",
            "final_window",
        ):
            del layer[field]
        layer.update(changes)
    (folder / "manifest.json").write_bytes(Manifest(**content | {"version": 1}).to_json())
