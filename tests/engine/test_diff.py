import json

import pytest

from kvfill.cli.main import main
from tests.support.engines import flags_for
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine


@pytest.mark.very_slow
def test_diff_passes_a_second_run_and_fails_four_times_the_layers(tiny, tmp_path):
    grid = ["--context", "100", "--batch", "1,4", "--output-len", "16", "--repeats", "8"]
    for name, layers in (("a", 8), ("again", 8), ("deep", 32)):
        flags = flags_for("llama", "--load-format", "dummy", "--max-model-len", "256")
        flags += ["--hf-overrides", json.dumps({"num_hidden_layers": layers})]
        flags += ["--strategy", "random", "--json", tmp_path / name]
        done = kvfill("bench", tiny("llama"), *grid, *flags)
        assert done.code == 0, done.err

    def code_against(name):
        # The limit leaves room for whatever else this machine runs meanwhile.
        return main(["diff", str(tmp_path / "a"), str(tmp_path / name), "--fail-over", "75"])

    assert (code_against("again"), code_against("deep")) == (0, 3)
