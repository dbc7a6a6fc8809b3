"""Replays recordings of noise on the rig."""

import torch

from kvfill.core.vllm.identity import identity
from kvfill.core.vllm.recorder import recorded_layers
from tests.support.recordings import noise, write_recording
from tests.support.rig import Rig


def replay_on_rig(folder, groups=None, prompts=(), **options):
    """Records prompts for some groups, and returns a config that replays or tiles them."""
    options.setdefault("on_miss", "tile")
    rig = Rig(groups)
    write_recording(folder, prompts, [recorded_layers(rig.worker._groups)], identity(rig.config))
    return {"strategy": {"name": "replay", "path": str(folder), **options}}


def assert_holds(rig, request, pages, prompt, group=0, first=0):
    """The request's pages from `first` on are these pages of the recorded prompt."""
    resolved = rig.worker._groups[group]
    rows = resolved.pages_of(torch.tensor(rig.table(request, group)))[first : first + len(pages)]
    for layer in resolved.layers:
        recorded = noise(prompt, 0, layer.name, layer.page_format)
        assert torch.equal(layer.view[rows], recorded[list(pages)])


def receipt_of(rig, request):
    rig.run()
    receipt = rig.receipts[request.request_id]
    return receipt["fidelity"], receipt["tokens_filled"], receipt["tokens_computed"]
