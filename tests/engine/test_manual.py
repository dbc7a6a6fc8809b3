"""The manual's commands, page by page and in their order, scaled down to a tiny model on a CPU."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.engines import SMOLLM, SMOLLM_FLAGS, flags_for, write_prompts
from tests.support.manual import CALLS, shell_of, write_configs
from tests.support.pools import write_trace
from tests.support.processes import ROOT, kvfill
from tests.support.servers import serving
from tests.support.tokens import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.very_slow]

PAGES = ["README.md", "docs/first-run.md", "docs/sizing.md", "docs/choosing.md"]
PAGES += ["docs/measuring.md", "docs/strategies.md", "docs/serving.md"]
PAGES += ["docs/inputs.md", "docs/support.md"]
SCALED = {
    r"HuggingFaceTB/\S+": "MODEL",
    r"(\d+)k\b": lambda found: str(8 * int(found[1])),
    r"parallel-size 4": "parallel-size 2",
    r"=(2,)?4,8": "=1,2",
    r"--batch (64,)?256": "--batch 4",
    r"(-ms \d+)": r"\g<1>0",  # A CPU meets these targets.
    r"kv-cache-dtype=auto,fp8": "dtype=float32,bfloat16",  # Few CPUs have an fp8 cache.
    r" --enable-expert-parallel": "",  # The CPU backend has none.
}
# It needs a drafter, and a GPU's sampler. `test_measure_clock.py` forces an acceptance length.
NOT_RUN = "synthetic_acceptance_length"


def commands_of(page):
    shell = shell_of((ROOT / page).read_text())
    for command in re.findall(r"^(?:kvfill|vllm serve) (?:[^'\n]|'[^']*')*", shell, re.M):
        for pattern, scaled in SCALED.items():
            command = re.sub(pattern, scaled, command)
        if NOT_RUN not in command:
            yield command


def gateway_log():
    """Two models, on either side of eight o'clock."""
    times = [
        f"2026-03-02 {minute}:{second:02}" for minute in ("07:59", "08:00") for second in range(60)
    ]
    return [
        {"time": time, "model": model, "input_tokens": 300, "output_tokens": 8}
        for time in times
        for model in ("small", "large")
    ]


def small_flags(words):
    if words[0] not in ("bench", "size", "record", "compare") or "--url" in words:
        return []
    return flags_for(
        "llama", "--max-num-seqs", 8, *["--window", 2, "--count", 20] * (words[0] == "size")
    )


@pytest.mark.parametrize("page", PAGES)
def test_its_commands_run(page, tiny, tmp_path):
    model, run = tiny("llama"), partial(kvfill, before=partial(os.chdir, tmp_path))
    shutil.copy(ROOT / "examples/trace.jsonl", tmp_path)
    write_prompts(tmp_path / "prompts.jsonl", [prompt_of(600, seed) for seed in range(64)])
    (tmp_path / "serve.yaml").write_text(f"model: {model}\nport: 8000\n")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write_configs(tmp_path)
    # The manual's own has one that fails on its model, on purpose.
    (tmp_path / "configs.yaml").write_text("plain:\nbfloat16: --dtype bfloat16\n")
    (tmp_path / "calls.csv").write_text(CALLS)
    write_trace(tmp_path / "gateway.jsonl", gateway_log())
    for name in ("before.json", "after.json", "tp4.json"):
        shutil.copy(ROOT / "tests/data/release-0.2.0/bench.json", tmp_path / name)
    commands = list(commands_of(page))
    assert commands
    for command in commands:
        words = shlex.split(command.replace("MODEL", str(model)), comments=True)
        with ExitStack() as servers:
            if words[0] == "vllm":
                transfer = words[-1].replace('"recording"', json.dumps(f"{tmp_path}/recording"))
                flags = "--kv-transfer-config", transfer
                server = servers.enter_context(serving(model, None, tmp_path, *flags))
                answer = server.complete(prompt=prompt_of(300), max_tokens=2)
                assert answer["kv_transfer_params"]["kvfill"]["tokens_filled"] == 299, command
                continue
            for index, word in enumerate(words):
                if word.startswith("http://"):
                    (logs := tmp_path / word[7:12]).mkdir()
                    server = serving(model, {"strategy": "real"}, logs, "--max-num-seqs", 8)
                    words[index] = servers.enter_context(server).url
            done = run(*words[1:], *small_flags(words[1:]))
            is_noisy = words[1] == "diff" and "settle it" in done.err
            assert done.code == 0 or is_noisy, f"{command}\n{done.err}"
            assert [file.read_text() for file in tmp_path.glob("*/*.error.txt")] == [], command


def test_its_clients_are_served(tmp_path):
    shell = shell_of("".join((ROOT / page).read_text() for page in PAGES))
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "One two three"}\n' * 4)
    shell = shell.replace("100000", "500").replace("len 256", "len 4")
    loads = re.findall(r"^vllm bench serve --model MODEL (.*)", shell, re.M)
    [curl] = re.findall(r"^curl .*", shell, re.M)
    assert len(loads) == 2
    with serving(SMOLLM, {}, tmp_path, *SMOLLM_FLAGS) as server:
        words = shlex.split(curl.replace("localhost:8000", server.url))
        answer = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
        assert answer["kv_transfer_params"]["kvfill"]["fidelity"] == "synthetic"
        for load in loads:
            flags = shlex.split(load.replace("prompts.jsonl", str(prompts)))
            assert server.bench(*flags, "--num-prompts", 4) == 4
