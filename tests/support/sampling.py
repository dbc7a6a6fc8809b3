"""A model with sampling settings of its own, and a record of those that reach an engine."""

import json
import shutil
from pathlib import Path

OF_THE_MODEL = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}


def with_own_sampling(model, folder):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(OF_THE_MODEL | {"do_sample": True}))
    return folder


def note_sampling(log, prompt, params):
    settings = {name: getattr(params, name) for name in OF_THE_MODEL}
    with Path(log).open("a") as file:
        print(json.dumps([len(prompt), params.max_tokens, settings]), file=file)


def noted_sampling(log, is_wanted):
    """The different settings among the requests whose prompt and output lengths are wanted."""
    rows = map(json.loads, Path(log).read_text().splitlines())
    found = {json.dumps(settings) for *lengths, settings in rows if is_wanted(*lengths)}
    return list(map(json.loads, found))
