"""A new user's way: a built wheel outside the checkout, and then the plugin tutorial."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.engines import flags_for
from tests.support.processes import ROOT

pytestmark = pytest.mark.engine


def test_a_wheel_and_the_tutorial_lead_to_a_benchmark_with_a_new_strategy(tiny, tmp_path):
    env, source, project = tmp_path / "env", tmp_path / "source", tmp_path / "project"
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    variables["PATH"] = f"{env}/bin:{variables['PATH']}"

    def run(*command):
        done = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    project.mkdir()
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    venv.create(env)
    (packages,) = env.glob("lib/*/site-packages")
    # A plain path lends this environment's vLLM, but not its editable kvfill.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    run("python", "-m", "pip", "install", *tmp_path.glob("*.whl"))
    installed = {
        each.name for each in packages.iterdir() if each.suffix not in (".pth", ".dist-info")
    }
    assert installed == {"kvfill"}, "it must bring no other name, and leave vLLM and torch alone"
    assert (packages / "kvfill/py.typed").exists()

    tutorial = (ROOT / "docs/plugins.md").read_text()
    files = re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", tutorial, re.S)
    assert len(files) == 3
    for name, content in files:
        (project / name).write_text(content)
    script = re.search(r"```sh\n(python -m pip install.*?)```", tutorial, re.S)[1]
    script += re.search(r"^kvfill bench .*", tutorial, re.M)[0].replace("MODEL", str(tiny("llama")))
    script += f" --json out.json --html out.html {' '.join(flags_for('llama'))}"
    shown = run("bash", "-ec", script)
    assert re.search(r"uniform +kvfill-uniform", shown)
    assert re.search(r"\d+ passed", shown)
    results = json.loads((project / "out.json").read_text())
    assert results["provenance"]["strategy"]["name"] == "uniform"
    assert [point["prefilled_tokens"] for point in results["points"]] == [0]
