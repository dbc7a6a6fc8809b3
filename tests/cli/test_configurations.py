"""`--vary`, `--configs` and `--starts`, on a scripted backend."""

import functools
import html
import json
import os
import shlex
from pathlib import Path

import pytest

from kvfill import measure
from kvfill.cli.main import main
from kvfill.errors import EngineError
from kvfill.measure import load
from kvfill.measure.engines.options import split_options
from kvfill.measure.engines.overrides import laid_over
from kvfill.measure.engines.serve_flags import KnownFlags
from kvfill.measure.sweep import plots
from tests.support.scripted import ScriptedBackend, sweep

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@functools.cache
def engine_flags():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return KnownFlags(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()))


def words_of(config):
    """As its engine would get them."""
    options = laid_over(split_options(config.engine_flags), config.overrides, engine_flags().action)
    return [word for option in options for word in option.words]


@pytest.fixture
def measured(monkeypatch, tmp_path, no_child):
    """The config of each start. A step takes a tenth of --block-size, and 0 cannot start."""
    configs = []

    def run_bench(config, on_progress):
        configs.append(config)
        flags = words_of(config)
        size = flags[flags.index("--block-size") + 1] if "--block-size" in flags else "50"
        if size == "0" or os.environ.get("IS_DOWN"):
            raise EngineError("the engine failed to start: <b>no memory</b>")

        def step_ms(batch):
            if size == os.environ.get("INTERRUPT") and batch > 1:
                raise KeyboardInterrupt
            return int(size) / 10 + batch

        described = {"devices": 1, "engine_flags": shlex.join(flags), "model": str(config.model)}
        described["serve_args"] = [str(config.model), *flags]
        if "DURING" in os.environ:
            assert bench(os.environ.pop("DURING")) == 1
        settings = config.model_dump(include={"batches", "max_tpot_ms"})
        return sweep(ScriptedBackend(step_ms), on_progress, described, **settings)

    monkeypatch.setattr("kvfill.measure.api.run_bench", run_bench)
    # Drawing is slow, and tested elsewhere.
    nothing = plots.sweep_plots({}, None)
    monkeypatch.setattr(plots, "sweep_plots", lambda *given: nothing)
    monkeypatch.chdir(tmp_path)
    return configs


def bench(line):
    try:
        return main(["bench", *shlex.split(line)])
    except SystemExit as stop:
        return stop.code


def flags_of(configs):
    return [shlex.join(words_of(config)) for config in configs]


def test_a_failure_is_recorded_and_the_rest_are_ranked(measured, capsys):
    assert bench("m --vary block-size=40,0,20 --max-tpot-ms 12.5 --dtype half --out o") == 0
    out, err = capsys.readouterr()
    line = "vllm serve m --dtype half --block-size 20"
    assert out.splitlines()[-2:] == ["To serve block-size=20:", line]
    assert "block-size=20 is the best. It makes 833 tokens/s for each device" in out
    assert "[3/3] Measuring block-size=20 (under a minute left)" in err
    cause = "the engine failed to start: <b>no memory</b>"
    assert Path("o/block-size=0.error.txt").read_text() == f"{cause}\n"
    assert f"block-size=0 is left out, because it failed: {cause}" in out
    report = Path("o/report.html").read_text()
    assert html.escape(cause) in report
    assert f"<pre>{line}" in report
    assert [load(f).max_batch[0].batch for f in sorted(Path("o").glob("*.json"))] == [10, 8]


def test_it_fails_if_none_can_start(measured, capsys):
    assert bench("m --vary block-size=0 --out o") == 1
    assert "no configuration could be measured" in capsys.readouterr().err


def test_starts_take_turns_and_one_that_failed_is_not_tried_again(measured):
    assert bench("m --vary block-size=1,0,2 --starts 2 --out o") == 0
    assert [flags[-1] for flags in flags_of(measured)] == list("10212")
    assert load("o/block-size=2.json").provenance.starts == 2


def test_starts_alone_give_one_result(measured, capsys):
    assert bench("m --starts 3 --json r.json --csv r.csv") == 0
    assert (len(measured), sorted(os.listdir())) == (3, ["r.csv", "r.json"])
    assert load("r.json") == load("r.csv")
    assert (load("r.json").complete, load("r.json").provenance.starts) == (True, 3)
    assert "6.00 ± 0.00" in capsys.readouterr().out


def test_an_interrupted_run_keeps_what_it_has_and_resumes(measured, monkeypatch, capsys):
    line = "m --vary block-size=1,2,3 --batch 1,2 --out o"
    monkeypatch.setenv("INTERRUPT", "2")
    assert bench(line) == 130
    assert "* block-size=2: The measurement is not complete." in capsys.readouterr().out
    assert [load(f).complete for f in sorted(Path("o").glob("*.json"))] == [True, False]
    monkeypatch.delenv("INTERRUPT")
    assert bench(line) == 0
    assert [flags[-1] for flags in flags_of(measured)] == list("1223")
    assert "Keeping 1 of 3 from o" in capsys.readouterr().err


def test_only_what_changed_is_measured_again(measured, monkeypatch):
    def measured_again(more=""):
        measured.clear()
        assert bench(f"model --configs c.yaml --out o {more}") == 0
        return [flags.split()[0] for flags in flags_of(measured)]

    Path("model").mkdir()
    Path("draft.json").write_text("1")
    draft = "b: {speculative-config: {model: draft.json}}"
    Path("c.yaml").write_text(f"a: --seed 1\n{draft}")
    both = ["--seed", "--speculative-config"]
    assert (measured_again(), measured_again("--verbose")) == (both, [])
    Path("c.yaml").write_text(f"a: --seed 2\n{draft}")
    assert measured_again() == both[:1]
    Path("draft.json").write_text("2")
    assert measured_again() == both[1:]
    assert (measured_again("--starts 2"), measured_again("--batch 2")) == (both, both)
    Path("model/weights").touch()
    assert measured_again() == both
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert measured_again() == both


def test_a_trace_in_a_subfolder_and_a_strategys_code_count(measured, monkeypatch):
    def is_measured_again():
        measured.clear()
        assert bench("m --prompts logs --strategy mine:Mine --out o") == 0
        return bool(measured)

    monkeypatch.syspath_prepend(".")
    Path("logs/monday").mkdir(parents=True)
    files = {"logs/monday/t.csv": "a", "mine.py": "import helper\n", "helper.py": "\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert (is_measured_again(), is_measured_again()) == (True, False)
    for name, text in files.items():
        Path(name).write_text(f"{text}# more")
        assert (is_measured_again(), is_measured_again()) == (True, False), name


@pytest.mark.parametrize("more", ["", "--vary top-p=0.5,1"])
def test_a_result_is_replaced_only_by_a_result(measured, monkeypatch, more):
    def kept():
        return {
            f.name: f.read_text() for f in Path("o").glob("*") if f.suffix in (".json", ".html")
        }

    line = f"--url http://127.0.0.1:1 --batch 1,2 {more} --out o"
    assert bench(line) == 0
    before = kept()
    assert len(before) == 2 + bool(more)
    monkeypatch.setenv("INTERRUPT", "50")
    assert (bench(line), kept()) == (130, before)
    monkeypatch.setenv("IS_DOWN", "1")
    assert (bench(line), kept()) == (1, before)
    assert list(Path("o").glob("*.error.txt"))


def test_a_second_command_for_one_folder_is_refused(measured, monkeypatch, capsys):
    monkeypatch.setenv("DURING", "m --seed 2 --out o")
    assert (bench("m --seed 1 --out o"), flags_of(measured)) == (0, ["--seed 1"])
    assert "another kvfill command is measuring into o" in capsys.readouterr().err


def test_text_in_a_file_of_configurations_stays_as_it_was_typed(measured):
    Path("c.yaml").write_text(
        "on: {revision: 0123456, enforce-eager: on}\n"
        "off: {revision: 1.10, sc: {revision: 0123456, model: no, num_speculative_tokens: 3}}\n"
        "1_000: {revision: 2026-01-02, cc.use_inductor_graph_partition: True}\n"
    )
    assert bench("m --configs c.yaml --out o") == 0
    assert sorted(file.stem for file in Path("o").glob("*.json")) == ["1_000", "off", "on"]
    speculation = {"revision": "0123456", "model": "no", "num_speculative_tokens": 3}
    assert flags_of(measured) == [
        "--revision 0123456 --enforce-eager",
        f"--revision 1.10 -sc '{json.dumps(speculation)}'",
        "--revision 2026-01-02 -cc.use_inductor_graph_partition true",
    ]


def test_several_configurations_run_from_python(measured):
    config = measure.BenchConfig(model="m", starts=2, out="o")
    ranking = measure.rank(
        config, {"seed": [1]}, {"quick": {"block-size": 1}, "bad": "--block-size 0"}
    )
    assert (list(ranking.results), list(ranking.failures)) == (["quick seed=1"], ["bad seed=1"])
    assert ranking.serve_lines == {"quick seed=1": "vllm serve m --block-size 1 --seed 1"}
    assert measure.bench(config).provenance.starts == 2


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--vary tp=1,2 --vary seed=3,3", ["-tp 1 --seed 3", "-tp 2 --seed 3"]),
        ("--vary --block_size=1 --block-size 9 --seed 1", ["--seed 1 --block-size 1"]),
        ("--vary 'quantization= , fp8' --quantization=awq", ["", "--quantization fp8"]),
        (
            "--vary enforce-eager=True,false --enforce-eager",
            ["--enforce-eager", "--no-enforce-eager"],
        ),
        ("--tensor-parallel-size 8 --vary tp=2,", ["-tp 2", ""]),
        ("--tensor-par 8 --no-enforce-eager --vary tp=2 --vary enforce_eager=", ["-tp 2"]),
        ("-O3 --port 1 --vary optimization-level=1 --vary port=", ["--optimization-level 1"]),
        (
            """-cc '{"mode": 3}' --vary compilation-config.cudagraph_mode=NONE,""",
            ["""-cc '{"mode": 3, "cudagraph_mode": "NONE"}'""", """-cc '{"mode": 3}'"""],
        ),
        ("-cc.mode=3 --vary compilation-config.backend=eager", ["-cc.mode=3 -cc.backend eager"]),
        ("--vary sc.method=a -sc.model m", ["-sc.model m -sc.method a"]),
        (
            """--vary cc.b.c=2 -cc '{"a": 1, "b": {"c": 1}}'""",
            ["""-cc '{"a": 1, "b": {"c": 2}}'"""],
        ),
    ],
)
def test_the_flags_that_a_grid_gives(measured, line, flags):
    assert bench(f"m {line} --out o") == 0
    assert flags_of(measured) == flags


def test_the_model_and_kvfills_own_flags_can_differ(measured):
    assert bench("--vary model=org/a,org/b --vary top-p=0.9, --top-p 0.5 --seed 1 --out o") == 0
    assert [(each.model, each.top_p) for each in measured] == [
        *(("org/a", 0.9), ("org/a", None), ("org/b", 0.9), ("org/b", None))
    ]
    assert set(flags_of(measured)) == {"--seed 1"}
    assert bench("--devices 2 --vary url=127.0.0.1:1,127.0.0.1:2 --out urls") == 0
    assert Path("o/model=org_a,top-p=default.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_way_to_write_a_set_of_flags(measured, encoding):
    text = f"""
plain:

mapping: {{Speculative_Config: {json.dumps(NGRAM)}, enforce-eager: yes}}
line: >
  --speculative-config '{json.dumps(NGRAM)}' --enforce-eager
words: [--speculative-config, {json.dumps(NGRAM)}, --enforce-eager]
../out side: ["--cudagraph-capture-sizes 1 2"]
"""
    Path("c.yaml").write_text(text, encoding, newline="\r\n")
    assert bench("m --configs c.yaml --out o") == 0
    speculating = f"--speculative-config '{json.dumps(NGRAM)}' --enforce-eager"
    assert flags_of(measured) == ["", *[speculating] * 3, "--cudagraph-capture-sizes 1 2"]
    assert (sorted(os.listdir()), len(list(Path("o").glob("*.json")))) == (["c.yaml", "o"], 5)


@pytest.mark.parametrize(
    ("line", "configs", "message"),
    [
        ("--vary seed=1,2", "", "need --out DIR"),
        ("--vary seed --out o", "", "is not a flag and its values"),
        ('--vary \'sc={"a": 1, "b": 2}\' --out o', "", "vary sc with --configs FILE"),
        ("--vary seed=1 --vary seed=2 --out o", "", "a flag is varied twice"),
        ("--vary seed=1 --json r.json --out o", "", "leave out --json"),
        ("--vary batch=1,2 --out o", "", "--batch must be the same for all"),
        ("--vary top-p=0.5,7 --out o", "", "top-p=7: 'top_p' should be less than"),
        (" ".join(f"--vary flag{n}=1,2" for n in range(40)) + " --out o", "", "the limit is 64"),
        ("--starts 2 --url http://127.0.0.1:1", "", "leave out --starts"),
        ("--starts 1m", "", "less than or equal to 100"),
        ("--configs c.yaml --out o", "- --seed 1", "must hold names and their flags"),
        ("--configs c.yaml --out o", "seed: 1", "'seed': '1' is a value"),
        ("--configs c.yaml --out o", "dtype: half", "'half' is a value"),
        ("--configs c.yaml --out o", "a: --x 'y", "'a': No closing quotation"),
        ("--configs c.yaml --out o", "a/b:\nA_b:", "would be saved in one file"),
        ("--configs c.yaml --out .", "mine:", "mine.json would be overwritten"),
        ("--configs c.yaml --out mine.json", "a:", "cannot write to mine.json"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_before_anything_starts(measured, capsys, line, configs, message):
    Path("c.yaml").write_text(configs)
    Path("mine.json").write_text("mine")
    assert bench(f"m {line}") in (1, 2)
    assert message in capsys.readouterr().err
    assert (measured, Path("mine.json").read_text()) == ([], "mine")
