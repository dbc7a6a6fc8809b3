"""Checks a recording against the cache that transformers computes."""

import torch


@torch.no_grad()
def assert_values_are_transformers(recording, model):
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    layers = [layer for layer in recording.layers if layer.kind == "attention"]
    assert layers
    for index, prompt in enumerate(recording.prompts):
        cache = loaded(torch.tensor([prompt[:-1]]), use_cache=True).past_key_values
        for layer in layers:
            kv = cache.layers[int(layer.name.split(".")[2])]
            expected = torch.cat([kv.keys[0], kv.values[0]], -1).transpose(0, 1)
            assert expected.shape[1:] == layer.shape[1:]
            values = recording.values(index, layer.name)
            torch.testing.assert_close(values, expected, atol=1e-3, rtol=1e-3)
