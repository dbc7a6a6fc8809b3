"""What each feature of the commands needs of vLLM. One that takes --url needs none of this."""

from kvfill.core.vllm.features import CONNECTOR, CONNECTORS, HYBRID_PREFIXES, REAL_KV, REPLAY
from kvfill.core.vllm.requirement import Feature, members

EXPERTS = "vllm.model_executor.layers.fused_moe"

OWN_ENGINE = Feature(
    "starting an engine",
    {
        "vllm": "envs",
        "vllm.config": "KVTransferConfig VllmConfig.uniform_decode_query_len "
        + members("ModelConfig", "get_diff_sampling_param get_vocab_size is_hybrid is_moe"),
        "vllm.distributed.kv_transfer": "get_kv_transfer_group",
        "vllm.distributed.kv_transfer.kv_connector.factory": "KVConnectorFactory",
        f"{CONNECTORS}.base": "KVConnectorBase_V1.get_required_kvcache_layout",
        "vllm.engine.arg_utils": members(
            "AsyncEngineArgs", "add_cli_args from_cli_args create_model_config create_engine_config"
        ),
        "vllm.renderers.chat_utils": "load_chat_template",
        "vllm.usage.usage_lib": "UsageContext.OPENAI_API_SERVER",
        "vllm.utils.argparse_utils": "FlexibleArgumentParser.load_config_file",
    },
    (CONNECTOR,),
)
IN_PROCESS = Feature(
    "`bench` on one engine",
    {
        "vllm": "SamplingParams",
        "vllm.inputs": "tokens_input",
        "vllm.utils.math_utils": "cdiv",
        "vllm.v1.core.kv_cache_manager": members(
            "KVCacheManager", "allocate_slots free take_new_block_ids coordinator"
        ),
        "vllm.v1.core.kv_cache_utils": "get_kv_cache_capacity",
        "vllm.v1.core.sched.scheduler": members(
            "Scheduler",
            "connector requests running has_requests kv_cache_manager kv_cache_config "
            "max_model_len max_num_active_reqs max_num_scheduled_tokens num_spec_tokens "
            "num_lookahead_tokens",
        ),
        "vllm.v1.engine": "FinishReason.LENGTH EngineCoreOutputs.scheduler_stats "
        + members("EngineCoreOutput", "new_token_ids prefill_stats kv_transfer_params"),
        "vllm.v1.engine.core": members("EngineCore", "scheduler batch_queue model_executor"),
        "vllm.v1.engine.core_client": members("InprocClient", "engine_core get_output add_request"),
        "vllm.v1.engine.input_processor": "InputProcessor.process_inputs",
        "vllm.v1.engine.llm_engine": members(
            "LLMEngine",
            "from_engine_args collective_rpc engine_core input_processor get_supported_tasks",
        ),
        "vllm.v1.metrics.stats": members(
            "SchedulerStats",
            "kv_cache_usage kv_connector_stats spec_decoding_stats cudagraph_stats",
        ),
        "vllm.v1.request": "Request.num_in_flight_tokens Request.num_preemptions",
        "vllm.v1.worker.worker_base": members(
            "WorkerBase", "execute_model sample_tokens get_model"
        ),
    },
    (OWN_ENGINE,),
)
SERVER = Feature(
    "`size`, or `bench` with data parallel",
    {"vllm.entrypoints.cli.main": "main"},
    (OWN_ENGINE,),
)
FRONT_END_FLAGS = Feature(
    "reading the flags of a server's front end", {"vllm.entrypoints.cli.serve": "make_arg_parser"}
)
OFFLOADING = Feature(
    "reading --kv-offloading-size", {"vllm.config": "VllmConfig._post_init_kv_transfer_config"}
)
TEXT = Feature("tokenizing text", {"vllm.tokenizers": "cached_tokenizer_from_config"})
CHATS = Feature(
    "tokenizing chats",
    {
        "vllm.entrypoints.openai.chat_completion.protocol": "ChatCompletionRequest",
        "vllm.renderers": "renderer_from_config chat_utils",
        "vllm.renderers.online_renderer": "OnlineRenderer.chat_template_config"
        "|OnlineRenderer.chat_template "
        + members("OnlineRenderer", "render_chat preprocess_chat use_harmony"),
    },
    (TEXT,),
)
CHECKED_KV = Feature(
    "`record` or `compare`",
    {"vllm.v1.engine": "EngineCoreOutputs.packed_logprobs|EngineCoreOutput.new_logprobs"},
    (REAL_KV, IN_PROCESS),
)
EXPERT_COUNTS = Feature(
    "counting an MoE's experts",
    {
        f"{EXPERTS}.router.fused_moe_router": "FusedMoERouter.select_experts",
        f"{EXPERTS}.runner.moe_runner": members("MoERunner", "_apply_quant_method router"),
        "vllm.v1.worker.gpu.cudagraph_utils": members(
            "CudaGraphManager", "dispatch _graphs_captured"
        ),
    },
    (IN_PROCESS,),
)
FORCED_ROUTING = Feature(
    "forced routing to experts",
    {
        "vllm.forward_context": "ForwardContext.is_padding get_forward_context "
        "is_forward_context_available",
        f"{EXPERTS}.router.routing_simulator_router": "RoutingStrategy.route_tokens "
        + members("RoutingSimulator", "register_strategy _routing_strategies"),
        "vllm._aiter_ops": "rocm_aiter_ops.is_fused_moe_enabled",
    },
    (OWN_ENGINE,),
)
EXPLAIN = Feature(
    "--explain",
    {
        "vllm.distributed": "get_pp_group",
        "vllm.model_executor.layers.linear": "LinearBase UnquantizedLinearMethod",
        "vllm.model_executor.layers.vocab_parallel_embedding": "ParallelLMHead "
        "VocabParallelEmbedding",
    },
    (IN_PROCESS,),
)
FEATURES = (
    *(CONNECTOR, HYBRID_PREFIXES, REPLAY, IN_PROCESS, SERVER, REAL_KV, CHECKED_KV, EXPLAIN),
    *(EXPERT_COUNTS, FORCED_ROUTING, TEXT, CHATS, FRONT_END_FLAGS, OFFLOADING),
)
