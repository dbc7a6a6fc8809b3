"""Writes logs, and reads them as a user does."""

import contextlib
import csv
import io
import json
import re
import shlex
from pathlib import Path

from kvfill.cli.main import main
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_trace
from kvfill.measure.prompt_options import PromptOptions

LOGS = Path(__file__).parents[1] / "data/logs"
NOW = 1_772_442_000  # 2026-03-02 09:00:00 UTC


def calls(count=20, gap=0.5, **fields):
    """A field's value may be a function of the row's number, and `...` leaves the field out."""
    usual = {"ts": lambda n: NOW + n * gap, "prompt_tokens": 500, "completion_tokens": 100}
    return [
        {
            name: value(n) if callable(value) else value
            for name, value in (usual | fields).items()
            if value is not ...
        }
        for n in range(count)
    ]


def write_log(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def run_check(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["check", "--json", *map(str, words)])
    return status, out.getvalue(), err.getvalue()


def check(path, *flags):
    """Its figures, and under "said" its sentences."""
    status, out, err = run_check("--prompts", path, *flags)
    assert status == 0, err
    return json.loads(out) | {"said": err}


def figures(path, *flags):
    found = check(path, *flags)
    names = "prompts", "mean_input_tokens", "mean_output_tokens", "requests_per_s"
    return tuple(found[name] for name in names)


def refusal(path, *flags):
    status, _, err = run_check("--prompts", path, *flags)
    assert status == 1
    return err


def advised(message):
    """The figures that each command in a message gives."""
    commands = re.findall(r"`kvfill check --prompts ([^`]*)`", message)
    return [figures(*shlex.split(command)) for command in commands]


def trace_of(path, count=None, **options):
    return read_trace(read_prompt_file(path, PromptOptions(**options), count), print).trace
