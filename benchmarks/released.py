"""Runs a benchmark on a released commit's source: `python -m benchmarks.released fill --mib 64`."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "d431855"  # 0.2.0
# Without this checkout's editable install, `benchmarks` finds kvfill in the folder that it is in.
IN_THAT_SOURCE = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import benchmarks, kvfill
assert kvfill.__file__.startswith(benchmarks.__path__[0].removesuffix("benchmarks"))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextmanager
def source_of(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


def run_in(source, script, arguments, **options):
    command = [sys.executable, "-c", IN_THAT_SOURCE, str(script), *map(str, arguments)]
    return subprocess.run(command, cwd=source, check=True, text=True, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("benchmark")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with source_of(args.commit) as source:
        run_in(source, source / f"benchmarks/{args.benchmark}.py", args.arguments)


if __name__ == "__main__":
    main()
