"""The slow imports, made once for every engine."""

import importlib
import shutil

MODULES = ["kvfill.cli.engine", "kvfill.core.vllm.steered", "vllm.entrypoints.llm"]
if not shutil.which("nvidia-smi"):
    MODULES += [
        "kvfill.core.writer.cpu_kernel",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ]
for module in MODULES:
    importlib.import_module(module)
