"""Run from the top of the repository, as `python -m benchmarks.NAME`."""

import importlib.util
import sys
from pathlib import Path

# A GPU machine may have nothing but torch and Triton, and no way to install kvfill.
if importlib.util.find_spec("kvfill") is None:
    root = Path(__file__).parents[1]
    spec = importlib.util.spec_from_file_location(
        "kvfill",
        root / "package/__init__.py",
        submodule_search_locations=[str(root / "package"), str(root)],
    )
    sys.modules["kvfill"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["kvfill"])
