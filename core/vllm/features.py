"""What each feature of the connector needs of vLLM."""

from kvfill.core.vllm.requirement import Feature, members

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"

CONNECTOR = Feature(
    "the connector",
    {
        f"{CONNECTORS}.base": "KVConnectorMetadata KVConnectorRole SupportsHMA "
        + members(
            "KVConnectorBase_V1",
            "on_new_request get_num_new_matched_tokens get_loaded_kv_cache_group_ids "
            "update_state_after_alloc build_connector_meta bind_kv_cache_manager "
            "register_kv_caches bind_connector_metadata start_load_kv _get_connector_metadata "
            "_vllm_config _kv_cache_config _kv_transfer_config",
        ),
        f"{CONNECTORS}.metrics": "KVConnectorStats KVConnectorPromMetrics",
        "vllm.platforms": "current_platform",
        "vllm.third_party.pynvml": "nvmlInit nvmlDeviceGetCount",
        "vllm.utils.cpu_resource_utils": "get_cgroup_memory_limit",
        "vllm.utils.torch_utils": "available_cpu_count",
        "vllm.v1.core.kv_cache_manager": "KVCacheBlocks.blocks "
        + members(
            "KVCacheManager",
            "block_pool enable_caching watermark_blocks get_computed_blocks_for_connector",
        ),
        "vllm.v1.core.kv_cache_coordinator": "KVCacheCoordinator.find_longest_cache_hit",
        "vllm.v1.engine.core": "EngineCore",
        "vllm.v1.core.sched.interface": "SchedulerInterface",
        "vllm.v1.core.sched.output": members(
            "SchedulerOutput", "new_block_ids_to_zero total_num_scheduled_tokens"
        ),
        "vllm.v1.kv_cache_interface": "create_kv_cache_views KVCacheTensor.layers "
        "KVCacheGroup.kv_cache_specs|KVCacheGroupSpec.kv_cache_spec "
        "KVCacheGroup.manager_cls|KVCacheGroupSpec.kv_cache_spec "
        "KVCacheGroup.enable_kv_transfer|KVCacheGroupSpec.enable_kv_transfer "
        "KVCacheGroup.host_resident|KVCacheGroupSpec.host_resident "
        "KVCacheConfig.global_kv_cache_groups|KVCacheGroup.distinct_specs|KVCacheGroupSpec "
        + members(
            "KVCacheConfig",
            "kv_cache_groups kv_cache_tensors num_blocks transfer_group_ids needs_kv_cache_zeroing",
        )
        + members(
            "AttentionSpec",
            "block_size dcp_sharded has_layer_views page_size_bytes real_page_size_bytes "
            "num_heads num_kv_heads num_head_slots num_states head_size head_size_v "
            "kv_quant_mode state_content_bytes state_content_size_bytes max_tp_shards",
        ),
        "vllm.v1.request": members(
            "Request",
            "prompt_token_ids prompt_embeds mm_features pooling_params lora_request resumable "
            "kv_transfer_params num_tokens num_output_tokens cache_salt block_hashes "
            "update_block_hashes skip_reading_external_kv|skip_reading_prefix_cache",
        ),
    },
)
HYBRID_PREFIXES = Feature(
    "prefix caching with recurrent layers",
    {
        f"{CONNECTORS}.base": "KVConnectorBase_V1.supports_divergent_local_hybrid_hits",
        "vllm.v1.core.kv_cache_coordinator": "KVCacheCoordinator.scheduler_block_size",
        "vllm.v1.core.kv_cache_manager": members(
            "KVCacheManager",
            "get_computed_blocks get_computed_blocks_for_connector truncate_computed_blocks",
        ),
    },
    (CONNECTOR,),
)
REPLAY = Feature(
    "replaying a recording",
    {"vllm.model_executor.layers.rotary_embedding": "_ROPE_DICT"},
    (CONNECTOR,),
)
REAL_KV = Feature(
    "making real KV",
    {
        "vllm": "SamplingParams.update_from_generation_config",
        f"{CONNECTORS}.base": members("KVConnectorBase_V1", "wait_for_save has_pending_push_work"),
        "vllm.tokenizers": "cached_tokenizer_from_config",
        "vllm.utils.gpu_sync_debug": "gpu_sync_allowed",
        "vllm.v1.core.sched.output": members(
            "SchedulerOutput", "kv_connector_block_state scheduled_cached_reqs scheduled_new_reqs"
        ),
        "vllm.v1.core.sched.scheduler": members(
            "Scheduler", "add_request requests update_from_output"
        ),
        "vllm.v1.engine": members("EngineCoreOutputs", "outputs finished_requests scheduler_stats"),
        "vllm.v1.engine.core": members(
            "EngineCore", "scheduler model_executor request_block_hasher"
        ),
    },
    (REPLAY,),
)
