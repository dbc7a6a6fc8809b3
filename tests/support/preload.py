"""The slow imports, made once for every engine, and what keeps the engines from repeating them."""

import gc
import importlib
import multiprocessing
import shutil

from vllm.model_executor.models import registry
from vllm.v1.executor import multiproc_executor

MODULES = [
    "kvfill.core.vllm.connector",
    "tests.support.driver",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
]
# With a GPU, these could start CUDA, which a fork does not survive.
if not shutil.which("nvidia-smi"):
    MODULES += [
        "kvfill.core.writer.cpu_kernel",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.layers.quantization.online.base",
        "vllm.model_executor.models.llama",
    ]
    # vLLM would import itself anew to look at each architecture, and again in each worker.
    registry._run_in_subprocess = lambda function: function()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
for module in MODULES:
    importlib.import_module(module)

# An engine collects garbage seven times, and would walk all of these modules each time.
gc.freeze()
gc.unfreeze = lambda: None
