import dataclasses
import json
import shlex
from pathlib import Path

import pytest

from kvfill.cli.commands.check import TRANSFER_KEYS
from kvfill.cli.main import main
from tests.support.installed import IS_NEWEST
from tests.support.recordings import write_recording

EXTRA = {"strategy": {"name": "random", "std": 0.001}}
WHOLE = {
    "kv_connector": "KVFillConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": EXTRA,
}
YAML = "# a comment\nstrategy:\n  name: random\n\n  std: 1.0e-3\n"


def check(argument, capsys):
    assert main(["check", str(argument)]) == 0
    flag, value = shlex.split(capsys.readouterr().out)
    assert flag == "--kv-transfer-config"
    return json.loads(value)


@pytest.mark.parametrize("given", [json.dumps(EXTRA), json.dumps(WHOLE), YAML])
def test_it_prints_the_line_to_paste(given, capsys):
    assert check(given, capsys) == WHOLE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.JSON", "\n" + json.dumps(WHOLE, indent=2)),
        ("c.yml", YAML),
        ("serve.yaml", f"port: 8000\nkv-transfer-config: '{json.dumps(WHOLE)}'\n"),
    ],
)
def test_files_as_people_save_them(name, text, encoding, tmp_path, capsys):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert check(tmp_path / name, capsys) == WHOLE


def test_it_looks_inside_a_multi_connector(capsys):
    def multi(child):
        extra = {"connectors": [{"kv_connector": "Other", "kv_role": "kv_both"}, child]}
        return WHOLE | {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}

    assert check(json.dumps(multi(WHOLE)), capsys) == multi(WHOLE)
    assert main(["check", json.dumps(multi(WHOLE | {"kv_connector_extra_config": {"x": 1}}))]) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('{"strategy": {"name": "random", "std": -1}}', "'std' should be greater"),
        ('{"Strategy": "random"}', "did you mean 'strategy'"),
        ('{"strategy": "none", "strategy": "random"}', "'strategy' is given twice"),
        ("strategy: none\nstrategy: random", "'strategy' is given twice"),
        ('{"strategy": "random",}', "not valid JSON at column 23"),
        ('{"a": ' * 5000, "nested too deeply"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("a: &x [1]\nb: *x", "aliases are not supported"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[1]", "must be an object"),
        ("missing.json", "cannot read missing.json"),
        (json.dumps(WHOLE | {"kv_role": "both"}), "'kv_role' must be one of"),
        (json.dumps(WHOLE | {"strategy": "random"}), "unknown key 'strategy'"),
        (json.dumps(WHOLE | {"kv_connector": "DecodeBenchConnector"}), "kv_connector_module_path"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(given, message, capsys):
    assert main(["check", given]) == 1
    assert message in capsys.readouterr().err


def test_the_listed_keys_are_vllms():
    from vllm.config import KVTransferConfig

    fields = {field.name for field in dataclasses.fields(KVTransferConfig)}
    assert fields == set(TRANSFER_KEYS) if IS_NEWEST else fields <= set(TRANSFER_KEYS)


@pytest.mark.parametrize(("std", "valid"), [("1e-3", True), ("1.0e3", True), ("1_e3", False)])
def test_check_and_the_server_agree_on_a_serve_config(std, valid, tmp_path):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from kvfill.core.config import parse_config

    file = tmp_path / "serve.yaml"
    file.write_text(
        "kv-transfer-config:\n  kv_connector: KVFillConnector\n  kv_role: kv_both\n"
        f"  kv_connector_extra_config:\n    strategy: {{name: random, std: {std}}}\n"
    )
    _, as_vllm_reads_it = FlexibleArgumentParser().load_config_file(str(file))
    extra = json.loads(as_vllm_reads_it)["kv_connector_extra_config"]
    assert main(["check", str(file)]) == (0 if valid else 1)
    if valid:
        assert parse_config(extra).strategy.options.std == float(std)
    else:
        with pytest.raises(ValueError, match="'std' should be a valid number"):
            parse_config(extra)


def test_a_name_that_looks_like_a_number_stays_text_as_it_does_in_vllm(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_recording(tmp_path / "1e3", [[5, 6]])
    extra = check("strategy: {name: replay, path: 1e3}", capsys)["kv_connector_extra_config"]
    assert extra["strategy"]["path"] == "1e3"


@pytest.mark.parametrize(("name", "is_said"), [("agent-sessions", True), ("burst", False)])
def test_it_says_how_many_sessions_it_found(name, is_said, capsys):
    main(["check", "--prompts", str(Path(__file__).parents[1] / f"data/prompts/{name}.jsonl")])
    assert ("It has 2 sessions." in capsys.readouterr().out) == is_said
