"""Seeded EAGLE, EAGLE3 and MTP checkpoints for the tiny Llama. No library can build these."""

import json

import torch
from safetensors.torch import load_file, save_file


class Checkpoint:
    """Starts from the Llama's config, with no weights."""

    def __init__(self, llama):
        self.config = json.loads((llama / "config.json").read_text())
        self.llama = load_file(llama / "model.safetensors")
        self.hidden = self.config["hidden_size"]
        self.weights = {}
        self._generator = torch.Generator().manual_seed(0)

    def draw(self, name, *shape):
        values = torch.randn(shape, generator=self._generator)
        self.weights[name] = values * self.config["initializer_range"]

    def add_norm(self, name):
        self.weights[f"{name}.weight"] = torch.ones(self.hidden)

    def add_decoder_layer(self, prefix, attention_inputs=1):
        for name, weight in self.llama.items():
            part = name.removeprefix("model.layers.0.")
            if part == name:
                continue
            if "norm" in part:
                self.weights[f"{prefix}.{part}"] = weight.clone()
            else:
                reads_input = part.split(".")[1] in ("q_proj", "k_proj", "v_proj")
                columns = weight.shape[1] * (attention_inputs if reads_input else 1)
                self.draw(f"{prefix}.{part}", len(weight), columns)

    def save(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors", {"format": "pt"})
        return folder


def eagle(llama, folder):
    drafter = Checkpoint(llama)
    drafter.config["num_hidden_layers"] = 1
    drafter.add_decoder_layer("layers.0")
    del drafter.weights["layers.0.input_layernorm.weight"]
    drafter.draw("fc.weight", drafter.hidden, 2 * drafter.hidden)
    drafter.weights["embed_tokens.weight"] = drafter.llama["model.embed_tokens.weight"]
    return llama, {"method": "eagle", "model": str(drafter.save(folder))}


def eagle3(llama, folder):
    drafter = Checkpoint(llama)
    tapped = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    drafter.config |= tapped | {"eagle_config": tapped, "num_hidden_layers": 1}
    drafter.config["draft_vocab_size"] = drafter.config["vocab_size"]
    # Its attention reads the token's embedding beside the hidden state.
    drafter.add_decoder_layer("midlayer", attention_inputs=2)
    drafter.add_norm("midlayer.hidden_norm")
    drafter.add_norm("norm")
    drafter.draw("fc.weight", drafter.hidden, 3 * drafter.hidden)
    drafter.weights["lm_head.weight"] = drafter.llama["lm_head.weight"]
    return llama, {"method": "eagle3", "model": str(drafter.save(folder))}


def mtp(llama, folder):
    """MiMo is the plainest model with an MTP layer: a Llama with biased attention inputs."""
    model, prefix = Checkpoint(llama), "model.mtp_layers.0"
    model.config |= {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2"}
    model.config["num_nextn_predict_layers"] = 1
    model.weights |= model.llama
    model.add_decoder_layer(prefix)
    for name, weight in list(model.weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            model.draw(name.replace("weight", "bias"), len(weight))
    for norm in ("token", "hidden", "final"):
        model.add_norm(f"{prefix}.{norm}_layernorm")
    model.draw(f"{prefix}.input_proj.weight", model.hidden, 2 * model.hidden)
    return model.save(folder), {"method": "mtp"}
