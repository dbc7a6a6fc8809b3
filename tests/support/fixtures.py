import functools
import json
from pathlib import Path

import pytest
import torch

CONFIGS = Path(__file__).parents[1] / "data/tiny-models"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def save_tokenizer(folder):
    """Words `w5` to `w511`, each its own number. Every text opens with token 1."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", "user", "assistant", *(f"w{i}" for i in range(5, 512))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Builds a checkpoint. Dummy weights are so small that a wrong cache would not show."""

    @functools.cache
    def build(name, seed=0, changes="{}"):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

        folder = tmp_path_factory.mktemp(name)
        fields = json.loads((CONFIGS / f"{name}.json").read_text()) | json.loads(changes)
        config = AutoConfig.for_model(**fields)
        maker = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            model = maker.from_config(config)
        if name == "vision-moe":  # Its published checkpoints, which vLLM reads, are transposed.
            for key, weight in model.named_parameters():
                weight.data = weight.data.mT.contiguous() if ".experts." in key else weight.data
        model.save_pretrained(folder, save_original_format=name != "vision-moe")
        if name == "llama":
            save_tokenizer(folder)
        return folder

    return build
