"""A model and its engine flags, checked before the engine starts. vLLM is imported only on use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from kvfill.core.vllm import plugin
from kvfill.core.vllm.realism import is_sparse, why_values_matter
from kvfill.core.vllm.requirement import require
from kvfill.errors import KVFillError
from kvfill.measure.config import Override
from kvfill.measure.engines.compat import given_graph_flag, with_offloading
from kvfill.measure.engines.features import FORCED_ROUTING, OFFLOADING, OWN_ENGINE, TEXT
from kvfill.measure.engines.own_line import serve_args
from kvfill.measure.engines.serve_flags import parse_serve_flags
from kvfill.text import first_problem

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.tokenizers import TokenizerLike

    from kvfill.core.config import ModelTraits

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken*", "*.tiktoken")
FIT_TO_CACHE = -1  # vLLM's value for "the longest that the cache can hold"
# What a completion gets where the model's generation_config is silent too.
PLAIN_SAMPLING = {
    **{"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0},
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
# How the names of the engine arguments begin that only several data-parallel ranks can use.
ONLY_FOR_SEVERAL_RANKS = (
    *("data_parallel_", "all2all_backend", "enable_dbo", "dbo_", "ubatch_size"),
    *("enable_eplb", "eplb_config", "enable_elastic_ep", "elastic_ep_"),
)
ROUTING_VARIABLE, EVEN_ROUTING = "VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random"


class EngineFlags:
    def __init__(
        self,
        model: str | None,
        words: Sequence[str],
        can_serve: bool = False,
        one_rank: bool = False,
        is_served: bool = False,
        overrides: Sequence[Override] = (),
    ) -> None:
        """With data parallel, `can_serve` keeps its flags and `one_rank` leaves them out.

        With `is_served` they are for a server, whatever its number of ranks.
        """
        # With the scheduler in this process, each call is one step and can be timed as one.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        if model and model.startswith((".", "/", "~")) and not Path(model).exists():
            raise KVFillError(f"cannot load the model {model!r}: there is no such folder")
        require(OWN_ENGINE)
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.renderers.chat_utils import load_chat_template

        try:
            parsed = parse_serve_flags(model, words, is_served, overrides)
            self.args: AsyncEngineArgs = AsyncEngineArgs.from_cli_args(parsed.engine)
            # What `apply_chat_template` takes beside the messages.
            self.chat_options: dict[str, Any] = parsed.chat.default_chat_template_kwargs or {}
            if template := load_chat_template(parsed.chat.chat_template):
                self.chat_options["chat_template"] = template
        except KVFillError:
            raise
        except Exception as error:
            raise KVFillError(f"engine flags: {cause_of(error)}") from error
        self.model, self.shown, self.left_out = parsed.model, parsed.shown, parsed.left_out
        self.chat, self.server_words = parsed.chat, parsed.server_words
        self._own_line, self._gives_length = parsed.own_line, self.args.max_model_len is not None
        self.replaced_transfer = self._take_connector()
        self.graph_flag = given_graph_flag(self.args)
        self.num_ranks: int = self.args.data_parallel_size
        if one_rank:
            self._drop_data_parallel()
        if self.args.data_parallel_size > 1 and not (can_serve or is_served):
            raise KVFillError(
                "this command drives one engine, so it cannot take --data-parallel-size; "
                "`kvfill bench` and `kvfill record` can"
            )
        if self.args.nnodes > 1 and one_rank:
            raise KVFillError(
                "kvfill records on this machine alone, so leave out --nnodes. Record at a "
                "--tensor-parallel-size that fits here, and change it with `kvfill convert`"
            )
        if self.args.nnodes > 1 or (self.args.data_parallel_size > 1 and self._spans_servers()):
            raise KVFillError(
                "kvfill starts all ranks on this machine, behind one port. For --nnodes, Ray "
                "or a load balancer, start `vllm serve` with the connector and give its --url"
            )
        folder = Path(self.model)
        has_tokenizer = any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        has_tokenizer |= bool(self.args.tokenizer or self.args.skip_tokenizer_init)
        self._lacks_tokenizer = folder.is_dir() and not has_tokenizer
        self.args.skip_tokenizer_init |= self._lacks_tokenizer
        try:
            self.model_config: ModelConfig = self.args.create_model_config()
        except Exception as error:
            raise KVFillError(f"cannot load the model {self.model!r}: {cause_of(error)}") from error
        self._mend_forced_routing()

    @property
    def speculates(self) -> bool:
        return bool(self.args.speculative_config or self.args.spec_method or self.args.spec_model)

    @property
    def has_dummy_weights(self) -> bool:
        return bool(self.args.load_format == "dummy")

    @property
    def traits(self) -> ModelTraits:
        from kvfill.core.config import ModelTraits

        why = why_values_matter(self.model_config, self.speculates)
        return ModelTraits(why, is_sparse(self.model_config), self.has_dummy_weights)

    def sampling(self, overrides: Mapping[str, float]) -> dict[str, float]:
        """What `vllm serve` gives a request that names only the overrides."""
        of_the_model = self.model_config.get_diff_sampling_param()
        defaults = {name: of_the_model.get(name, plain) for name, plain in PLAIN_SAMPLING.items()}
        return {**defaults, **overrides}

    def serve_args(self, max_model_len: int) -> tuple[list[str], str | None]:
        """`max_model_len` is what the engine came to."""
        needed = {}
        if max_model_len < self.model_config.max_model_len and not self._gives_length:
            why = f"the KV cache holds {max_model_len:,} tokens, fewer than the model's length"
            needed[why] = ["--max-model-len", "auto"]
        if self._lacks_tokenizer:
            needed["the model has no tokenizer"] = ["--skip-tokenizer-init"]
        return serve_args(self.model, self._own_line, needed)

    def set_sweep_defaults(self, keeps_prefix_caching: bool = False) -> None:
        if self.args.enable_prefix_caching is None and not keeps_prefix_caching:
            self.args.enable_prefix_caching = False
        if self.args.max_model_len is None:
            self.args.max_model_len = FIT_TO_CACHE

    def force_even_routing(self) -> bool:
        """For an MoE with dummy weights, whose own routing is meaningless. Whether it did.

        A user who has set the variable, even to nothing, has chosen.
        """
        is_meaningless = self.model_config.is_moe and self.has_dummy_weights
        if not (is_meaningless and can_simulate_routing()) or ROUTING_VARIABLE in os.environ:
            return False
        os.environ[ROUTING_VARIABLE] = EVEN_ROUTING
        self._mend_forced_routing()
        return True

    def _mend_forced_routing(self) -> None:
        """Whoever forced it. kvfill's plugin does so in each process, this one included."""
        if not (self.model_config.is_moe and os.environ.get(ROUTING_VARIABLE)):
            return
        require(FORCED_ROUTING)
        os.environ[plugin.MENDS_ROUTING_VARIABLE] = "1"
        if "VLLM_PLUGINS" in os.environ:
            os.environ["VLLM_PLUGINS"] += ",kvfill"
        plugin.register()

    def _take_connector(self) -> dict[str, Any] | None:
        """The --kv-transfer-config that was given or implied, which the engine then lacks."""
        transfer = self.args.kv_transfer_config
        if self.args.kv_offloading_size is not None:
            require(OFFLOADING)
            transfer = with_offloading(self.args)
        self.args.kv_transfer_config = self.args.kv_offloading_size = None
        return None if transfer is None else dict(vars(transfer))

    def _drop_data_parallel(self) -> None:
        """Leave one rank, without what only several can use."""
        if self.args.nnodes <= self.args.data_parallel_size:  # Each rank lies within one node.
            self.args.nnodes, self.args.node_rank = 1, 0
        for field in fields(self.args):
            if field.name.startswith(ONLY_FOR_SEVERAL_RANKS):
                factory = field.default_factory
                setattr(self.args, field.name, field.default if factory is MISSING else factory())

    def _spans_servers(self) -> bool:
        args = self.args
        return bool(
            args.data_parallel_size_local not in (None, args.data_parallel_size)
            or args.data_parallel_backend == "ray"
            or args.data_parallel_external_lb
            or args.data_parallel_hybrid_lb
            or args.data_parallel_multi_port_external_lb
            or (args.data_parallel_rank, args.data_parallel_start_rank) != (None, None)
        )

    @cached_property
    def tokenizer(self) -> TokenizerLike:
        require(TEXT)
        from vllm.tokenizers import cached_tokenizer_from_config

        try:
            tokenizer = cached_tokenizer_from_config(self.model_config)
        except Exception as error:
            raise KVFillError(f"cannot load the tokenizer: {cause_of(error)}") from error
        if tokenizer is None:
            raise KVFillError("the model has no tokenizer, so prompts need `prompt_token_ids`")
        return tokenizer


def can_simulate_routing() -> bool:
    """The CPU's kernel for experts, for one, refuses the type of a simulated router's indices."""
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda_alike())


def cause_of(error: BaseException) -> str:
    """The words of an error, without the dump that pydantic wraps around vLLM's messages."""
    if isinstance(error, ValidationError):
        return first_problem(error, with_field=False)
    return str(error) or type(error).__name__
