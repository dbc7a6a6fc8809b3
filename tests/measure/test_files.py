"""Saving results, and loading them again."""

import csv
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kvfill.cli.main import main
from kvfill.measure import BenchConfig, CompareResult, KVFillError, load
from kvfill.measure.commands import MAX_RESULT_BYTES, files_of
from kvfill.measure.progress import ignore, saving
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.result import BenchResult
from tests.support.scripted import RELEASED, ScriptedBackend, sweep

HOSTILE = "=1+1 <script>[red]x[/red]\x1b[2J"


@pytest.fixture
def result():
    backend = ScriptedBackend(drafts=3, accepts=1)
    return sweep(backend, provenance={"model": HOSTILE}, batches=[1, 20], max_tpot_ms=9)


def save(result, **paths):
    with files_of(BenchConfig(**paths)) as files:
        files.save(result)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_json_and_csv_both_load_as_what_was_saved(result, tmp_path):
    save(result, json_path=tmp_path / "r.json", csv_path=tmp_path / "r.csv")
    assert load(tmp_path / "r.json") == load(str(tmp_path / "r.csv")) == result
    *_, last_point, skipped = rows_of(tmp_path / "r.csv")
    assert (last_point["batch"], last_point["max_batch"]) == ("15", "15")
    assert (last_point["max_batch_limited_by"], last_point["max_tpot_ms"]) == (
        "the KV cache",
        "9.0",
    )
    assert (skipped["skipped"], skipped["largest_batch"]) == ("it exceeds the KV cache", "15")


def test_text_stays_text(result, tmp_path):
    result = result.model_copy(update={"warnings": [HOSTILE]})
    save(result, csv_path=tmp_path / "r.csv", html_path=tmp_path / "r.html")
    assert rows_of(tmp_path / "r.csv")[0]["model"] == f"'{HOSTILE}"
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<script>"), page.count("&lt;script&gt;")) == (0, 4)


def is_kept_in(new, old):
    if isinstance(old, dict):
        return all(is_kept_in(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(is_kept_in(*pair) for pair in zip(new, old, strict=True))
    return new == old


RELEASES = {name: RELEASED.with_name(f"release-{name}") for name in ("0.1.0", "0.2.0", "0.3.0")}
KINDS = {"bench": BenchResult, "compare": CompareResult, "size": SizeResult}
SAVED = [path for each in RELEASES.values() for path in each.glob("*.json") if path.stem in KINDS]


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_released_json_loads_with_every_value(path):
    loaded = load(path)
    assert type(loaded) is KINDS[path.stem]
    assert main(["report", str(path)]) == 0
    assert is_kept_in(loaded.model_dump(), json.loads(path.read_text()))


@pytest.mark.parametrize("folder", RELEASES.values(), ids=RELEASES)
def test_the_released_csv_loads_and_its_columns_keep_their_places(folder, tmp_path):
    from_csv, from_json = load(folder / "bench.csv"), load(folder / "bench.json")
    assert (from_csv.points, from_csv.provenance) == (from_json.points, from_json.provenance)
    assert [row.reason for row in from_csv.skipped] == [row.reason for row in from_json.skipped]
    save(from_json, csv_path=tmp_path / "r.csv")
    for new, old in zip(rows_of(tmp_path / "r.csv"), rows_of(folder / "bench.csv"), strict=True):
        assert list(new.items())[: len(old)] == list(old.items())


def test_loading_needs_neither_vllm_nor_torch():
    program = (
        "import sys; sys.modules.update(vllm=None, torch=None); from kvfill.measure import load; "
        "print(load(sys.argv[1]).points[0].context)"
    )
    command = [sys.executable, "-c", program, RELEASED / "bench.json"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "100\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["bench.json", "bench.csv"])
def test_files_as_people_save_them(name, encoding, tmp_path):
    text = "\n" + (RELEASED / name).read_text().replace("\n", "\n\n")
    (tmp_path / "RESULT").write_text(text, encoding, newline="\r\n")
    assert load(tmp_path / "RESULT") == load(RELEASED / name)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("bench.json", '"points"', '"dots"', "no `points`, `runs` or `trials`"),
        ("bench.json", '"points"', '"format_version": 3, "points"', "format version 3"),
        ("bench.json", '"context": 100', '"context": "x"', "'points.0.context' should .*, not 'x'"),
        ("bench.json", '"tpot_ms": ', '"tpot_ms": NaN, "was": ', "finite number"),
        ("bench.json", '"points": [', '"points": ' + "[" * 100_000, "nested too deeply"),
        ("bench.csv", ",", ";", "with commas between them"),
        ("bench.csv", "\n100,", "\n1,000,", "line 2: 30 cells under 29 columns"),
        ("bench.csv", ",float32,", ",float16,", "mixes several sweeps: its rows differ in dtype"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_result_is_named(name, old, new, message, tmp_path):
    (tmp_path / name).write_text((RELEASED / name).read_text().replace(old, new, 1))
    with pytest.raises(KVFillError, match=f"{name}.*{message}"):
        load(tmp_path / name)


def test_a_file_that_is_too_large_is_refused(tmp_path):
    (tmp_path / "r.json").touch()
    os.truncate(tmp_path / "r.json", MAX_RESULT_BYTES + 1)
    with pytest.raises(KVFillError, match="the limit is 64 MiB"):
        load(tmp_path / "r.json")


@contextmanager
def files_limited_to(num_bytes):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_damages_no_file(result, tmp_path):
    save(result, json_path=tmp_path / "r.json", csv_path=tmp_path / "r.csv")
    fits = (tmp_path / "r.csv").stat().st_size
    assert fits < (tmp_path / "r.json").stat().st_size
    (tmp_path / "r.json").write_text("an older result")
    (tmp_path / "r.csv").unlink()
    with (
        pytest.raises(KVFillError, match=r"^cannot write \S*r.json: [^;]*$"),
        files_limited_to(fits),
    ):
        save(result, json_path=tmp_path / "r.json", csv_path=tmp_path / "r.csv")
    assert (tmp_path / "r.json").read_text() == "an older result"
    assert load(tmp_path / "r.csv") == result
    assert len(list(tmp_path.iterdir())) == 2


def test_a_link_and_a_files_mode_survive(result, tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    save(result, json_path=tmp_path / "link.json")
    assert load(tmp_path / "real.json") == result
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_standard_output_gets_one_result_at_the_end(capfd):
    with files_of(BenchConfig(json_path="/dev/fd/1")) as files:
        sweep(ScriptedBackend(), saving(files, ignore), batches=[1, 2])
    assert len(json.loads(capfd.readouterr().out)["points"]) == 2
