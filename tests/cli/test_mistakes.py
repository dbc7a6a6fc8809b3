"""A user's mistake gets one line and its exit code: 2 for a bad argument, 1 for a failure."""

import os

import pytest

from kvfill.cli.main import main
from tests.support.processes import kvfill_without


@pytest.mark.parametrize(
    ("arguments", "expected", "message"),
    [
        ("bench m --context abc", 2, "'abc': it is not a whole number"),
        ("bench m --context 512,", 2, "'512,': it is not a whole number"),
        ("bench m --context 4k..2k", 2, "names its shortest length first"),
        ("bench m --percentile 0.99", 2, "'0.99': it should be greater than 1"),
        ("bench m --devices 2", 1, "--devices has a use only with --url"),
        ("bench m --batch 0", 2, "greater than or equal to 1"),
        ("bench m --max-tpot-ms nan", 2, "a finite number"),
        ("bench m --json missing/out.json", 2, "cannot write missing/out.json"),
        ("bench m --html .", 2, "cannot write .: Is a directory"),
        ("bench m --strategy {oops", 2, "not valid JSON"),
        ("bench m --strategy rnd", 1, "unknown strategy 'rnd'; installed: constant"),
        ("bench ./missing", 1, "cannot load the model './missing'"),
        ("bench m --precision 0", 2, "greater than 0"),
        ("bench m --json out --csv ./out", 1, "out is named for two kinds of result"),
        ("bench", 2, "the following arguments are required: MODEL"),
        ("record m --prompts missing.jsonl --out out", 1, "cannot read missing.jsonl"),
        ("compare m --prompts p --repeats 1", 2, "greater than or equal to 2"),
        ("check --prompts t.csv --time-feild at", 2, "unrecognized arguments: --time-feild"),
        ("check {} --prompts t.csv", 2, "not both"),
        ("inspect missing", 1, "missing is not a recording"),
        ("inspect x --bogus", 2, "unrecognized arguments: --bogus"),
    ],
)
@pytest.mark.usefixtures("no_child")
def test_one_line_and_a_failing_exit(arguments, expected, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", os.environ.copy())
    try:
        code = main(arguments.split())
    except SystemExit as stop:
        code = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert code == expected
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", ["--help", "--version", "bench --help"])
def test_help_and_version_do_not_wait_for_torch(arguments, tmp_path):
    done = kvfill_without(["torch"], tmp_path, *arguments.split())
    assert (done.returncode, done.stderr) == (0, "")
    assert "kvfill" in done.stdout


def test_a_missing_vllm_gets_one_line(tmp_path):
    done = kvfill_without(["vllm"], tmp_path, "bench", "model")
    assert done.returncode == 1
    assert done.stderr.startswith("kvfill: vLLM is not installed; kvfill is tested on")
    assert done.stderr.count("\n") == 1


def test_a_vllm_that_lacks_something_gets_one_line(monkeypatch):
    import kvfill

    monkeypatch.delattr("vllm.v1.kv_cache_interface.create_kv_cache_views")
    with pytest.raises(ImportError, match=r"because vLLM \S+ lacks \S+create_kv_cache_views"):
        _ = kvfill.KVFillConnector
