"""A server's command line, pasted."""

import json
import os
import shlex

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector import utils as connector_utils

from kvfill.cli.main import build_parser, main, with_model_first
from kvfill.core.vllm import own_engine
from kvfill.errors import KVFillError
from kvfill.measure import BenchConfig
from kvfill.measure.deployments.own_engine import OwnEngine
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.provenance import WorkerInfo, hardware
from kvfill.measure.engines.recipe_connector import own_transfer_config
from kvfill.measure.engines.tokenizer import tokenize
from kvfill.measure.inputs.files import read_prompt_file
from tests.support.installed import IS_NEWEST, LATEST


@pytest.fixture
def flags_of(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").symlink_to(tiny("llama"))

    def flags_of(line):
        words = with_model_first(["bench", *shlex.split(line)])
        args, unknown = build_parser().parse_known_args(words)
        return EngineFlags(args.model, unknown)

    return flags_of


@pytest.mark.parametrize("start", ["llama", "vllm serve llama", "vllm serve --model llama"])
def test_the_front_ends_flags_are_left_out(start, flags_of):
    flags = flags_of(
        f"{start} --host 0.0.0.0 --port=8000 --max_model_len=2k --api-key secret secret "
        "--enable-auto-tool-choice --tool_call_parser hermes -cc.mode=0 --max-logprobs -1 --batch 4"
    )
    assert flags.left_out == [
        *("--host", "--port", "--api-key", "--enable-auto-tool-choice", "--tool-call-parser")
    ]
    assert flags.shown == ["--max_model_len=2k", "-cc.mode=0", "--max-logprobs", "-1"]
    assert (flags.model, flags.args.max_model_len, flags.args.max_logprobs) == ("llama", 2000, -1)


@pytest.mark.parametrize("line", ["--config serve.yaml", "llama --config=serve.yaml"])
def test_a_config_file_is_read_and_the_command_line_wins(line, flags_of, tmp_path):
    text = "model: llama\n\nport: 8000\napi-key: [secret]\nmax_num_seqs: 7\nseed: 1\n"
    (tmp_path / "serve.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    flags = flags_of(f"{line} --seed 2")
    assert (flags.model, flags.args.max_num_seqs, flags.args.seed) == ("llama", 7, 2)
    assert flags.left_out == ["--port", "--api-key"]
    assert " ".join(flags.shown) == "--max_num_seqs 7 --seed 1 --seed 2"


def test_the_servers_chat_template_is_used(flags_of, tmp_path):
    (tmp_path / "chat.jinja").write_text("w9 {{ extra }} {{ messages[0].content }}")
    messages = [{"role": "user", "content": "w20"}]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": messages}))
    kwargs = """--default-chat-template-kwargs '{"extra": "w8"}'"""
    flags = flags_of(f"llama --chat-template chat.jinja {kwargs}")
    file = read_prompt_file(tmp_path / "p.jsonl")
    assert (tokenize(file, flags, None, None, 0, print), flags.left_out) == ([[9, 8, 20]], [])


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("llama --port 1 --bogus", "", "unrecognized arguments: --bogus"),
        ("llama -dp 2", "", "one engine"),
        ("llama -tp 2 --nnodes 2", "", "all ranks on this machine.* --nnodes.* --url"),
        ("llama --chat-template missing.jinja", "", "missing.jinja"),
        ("llama --config missing.yaml", "", "cannot read missing.yaml"),
        ("llama --config serve.yaml", "", "serve.yaml must hold flags and values"),
        ("llama --config serve.yaml", "a: [", "vLLM cannot read serve.yaml"),
        ("llama --config serve.yaml", "a: " + "[" * 5000, "serve.yaml is nested too deeply"),
        ("llama --config serve.yaml", "#" * (2 << 20), "the limit is 1 MiB"),
        ("--config serve.yaml", "port: 1", "no model is given"),
    ],
    ids=lambda value: value[:25],
)
def test_mistakes_are_named(line, config, message, flags_of, tmp_path):
    (tmp_path / "serve.yaml").write_text(config)
    with pytest.raises(KVFillError, match=message):
        flags_of(line)


def test_provenance_holds_no_token(flags_of):
    flags = flags_of("llama --hf-token secret --hf_token=secret --hf-tok secret --dtype half")
    assert [word for word in flags.shown if word[0] != "-"] == [*["<secret:HF_TOKEN>"] * 3, "half"]


def test_hardware_counts_the_devices_that_workers_use(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    assert hardware([WorkerInfo("NVIDIA H100", set(), "FULL")] * 2).startswith("2 x NVIDIA H100; ")


@pytest.mark.parametrize("flag", ["--data-parallel-size-local 1", "--data-parallel-backend ray"])
def test_ranks_on_other_machines_are_sent_to_url(flag, tiny, monkeypatch, capfd, no_child):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert main(["bench", str(tiny("llama")), "-dp", "2", *flag.split()]) == 1
    assert "give its --url" in capfd.readouterr().err


def test_our_own_server_gets_the_engines_flags_and_keeps_its_metrics(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    words = [
        "-dp",
        "2",
        "--hf-token",
        "secret",
        "--api-server-count",
        "1",
        "--port",
        "80",
        "--disable-log-stats",
    ]
    flags = EngineFlags(str(tiny("llama")), words, can_serve=True)
    assert (flags.server_words, flags.left_out) == (words[:6], ["--port"])


def test_a_recording_over_several_nodes_is_refused_unless_each_rank_lies_in_one(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    model, words = str(tiny("llama")), ["-tp", "2", "--nnodes", "2"]
    with pytest.raises(KVFillError, match="records on this machine alone"):
        EngineFlags(model, words, one_rank=True)
    assert EngineFlags(model, [*words, "-dp", "2"], one_rank=True).args.nnodes == 1


def transfer(name="KVFillConnector", **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


@pytest.fixture
def deployment(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def deployment(*words, model="llama", **settings):
        return OwnEngine(BenchConfig(model=tiny(model), engine_flags=words, **settings), print)

    return deployment


NIXL, NONE = transfer("NixlConnector"), transfer(strategy="none")


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        (NIXL, {}, None),
        (transfer(), {}, {"name": "constant", "value": 0.015}),
        (transfer(fill_mean=0.5), {}, {"name": "constant", "value": 0.5}),
        (transfer("MultiConnector", connectors=[NIXL, NONE]), {}, {"name": "none"}),
        (transfer(), {"strategy": "none"}, {"name": "none"}),
        (transfer(), {"strategy": "auto"}, None),
    ],
)
def test_only_our_own_connector_in_a_recipe_gives_the_strategy(
    given, settings, expected, deployment
):
    made = deployment("-dp", "2", "--kv-transfer-config", json.dumps(given), **settings)
    assert (None if made._fill.reason else made._fill.description) == expected
    assert (made.flags.args.kv_transfer_config, made.flags.server_words) == (None, ["-dp", "2"])


CONSUMER = {"kv_role": "kv_consumer"}
CANONICAL = transfer("MooncakeConnector", canonical_kv=True)  # a key from 0.36 on


def config_in_place_of(deployment, words):
    made = deployment(*words)
    made.flags.args.kv_transfer_config = KVTransferConfig(
        **own_transfer_config(made.flags.replaced_transfer, own_engine.__name__, "random")
    )
    return made.flags.args.create_engine_config()


@pytest.mark.parametrize(
    ("words", "role", "layout", "is_canonical"),
    [
        ([], "kv_both", None, True),
        (["--kv-transfer-config", NIXL | CONSUMER], "kv_consumer", "LBHNC", False),
        (["--kv-transfer-config", CANONICAL | CONSUMER], "kv_consumer", "LBHNC", IS_NEWEST),
        (["--kv-transfer-config", transfer() | CONSUMER], "kv_consumer", None, True),
        (["--kv-transfer-config", transfer("NotInstalled") | CONSUMER], "kv_consumer", None, False),
        (["--kv-offloading-size", 1], "kv_both", "LBHNC", False),
        (
            ["--kv-transfer-config", transfer("MultiConnector", connectors=[NIXL, NONE])],
            "kv_both",
            "LBHNC",
            False,
        ),
    ],
)
def test_a_recipes_role_layout_and_fast_paths_carry_over(
    words, role, layout, is_canonical, deployment
):
    words = [each if isinstance(each, str) else json.dumps(each) for each in words]
    config = config_in_place_of(deployment, words)
    assert config.kv_transfer_config.kv_role == role
    assert connector_utils.get_kv_connector_cache_layout(config) == layout
    if LATEST:
        assert connector_utils.kv_connector_may_load_foreign_kv(config) != is_canonical


def test_a_recipes_own_on_preempt_carries_over(deployment):
    words = ["--kv-transfer-config", json.dumps(transfer(on_preempt="refill"))]
    extra = config_in_place_of(deployment, words).kv_transfer_config.kv_connector_extra_config
    assert own_engine.OwnEngineConnector.read_config(extra).refill


def test_a_mistake_in_our_own_connector_names_its_flag(deployment):
    with pytest.raises(KVFillError, match=r"^--kv-transfer-config: .*'randm'"):
        deployment("--kv-transfer-config", json.dumps(transfer(strategy="randm")))


@pytest.mark.parametrize(
    ("model", "weights", "given", "expected"),
    [
        ("moe", "dummy", None, "uniform_random"),
        ("moe", "dummy", "normal_routing", "normal_routing"),
        ("moe", "dummy", "", ""),
        ("moe", "auto", None, None),
        ("llama", "dummy", None, None),
    ],
)
def test_routing_is_forced_only_for_dummy_experts_and_a_users_choice_stands(
    model, weights, given, expected, deployment, monkeypatch
):
    monkeypatch.setattr("kvfill.measure.engines.flags.can_simulate_routing", lambda: True)
    variable = "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"
    os.environ.update({} if given is None else {variable: given})
    deployment("--load-format", weights, model=model)
    assert os.environ.get(variable) == expected
