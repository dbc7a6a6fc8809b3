"""A model and its engine flags, parsed by vLLM itself and checked before the engine starts."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from kvfill.core.vllm.requirement import require_vllm
from kvfill.errors import KVFillError

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken*", "*.tiktoken")


class EngineFlags:
    def __init__(self, model: str, flags: Sequence[str]) -> None:
        # With the scheduler in this process, each call is one step and can be timed as one.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if model.startswith((".", "/", "~")) and not Path(model).exists():
            raise KVFillError(f"cannot load the model {model!r}: there is no such folder")
        require_vllm()
        self.given = list(flags)
        self.args = _parse(model, flags)
        if self.args.kv_transfer_config is not None:
            raise KVFillError("--kv-transfer-config is set by kvfill; choose with --strategy")
        if self.args.data_parallel_size > 1:
            raise KVFillError(
                "this command drives one engine, so it cannot take --data-parallel-size; "
                "use the connector with `vllm serve`"
            )
        folder = Path(model)
        has_tokenizer = any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        if folder.is_dir() and not has_tokenizer and self.args.tokenizer is None:
            self.args.skip_tokenizer_init = True
        try:
            self.model_config = self.args.create_model_config()
        except Exception as error:
            raise KVFillError(f"cannot load the model {model!r}: {cause_of(error)}") from error

    @cached_property
    def tokenizer(self) -> Any:
        from vllm.tokenizers import cached_tokenizer_from_config

        try:
            tokenizer = cached_tokenizer_from_config(self.model_config)
        except Exception as error:
            raise KVFillError(f"cannot load the tokenizer: {cause_of(error)}") from error
        if tokenizer is None:
            raise KVFillError("the model has no tokenizer, so prompts need `prompt_token_ids`")
        return tokenizer


def cause_of(error: BaseException) -> str:
    """The words of an error, without the dump that pydantic wraps around vLLM's messages."""
    if callable(details := getattr(error, "errors", None)):
        return str(details()[0]["msg"]).removeprefix("Value error, ")
    return str(error) or type(error).__name__


def _parse(model: str, flags: Sequence[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise KVFillError(f"engine flags: {message}")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = refuse
    # vLLM expands --config only on a line that is shaped like that of `vllm serve`.
    parser.add_argument("command")
    parser.add_argument("model_tag")
    try:
        parsed = parser.parse_args(["serve", model, *flags])
        parsed.model = model
        return AsyncEngineArgs.from_cli_args(parsed)
    except KVFillError:
        raise
    except Exception as error:
        refuse(cause_of(error))
