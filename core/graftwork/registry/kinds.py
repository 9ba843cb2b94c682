"""The kinds of provider: each one's hook, and the option that names it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    hook: str
    option: str | None
    label: str


KINDS = {
    kind.name: kind
    for kind in (
        Kind("platform", "graftwork_platforms", "device", "platform"),
        Kind("attention", "graftwork_attention_backends", "attention_backend", "attention backend"),
        Kind("kernels", "graftwork_kernels", "kernel_backend", "kernel backend"),
        Kind("sampler", "graftwork_samplers", "sampling_backend", "sampler"),
        Kind("logit_processor", "graftwork_logit_processors", None, "logit processor"),
        Kind("proposer", "graftwork_proposers", "speculative_algorithm", "proposer"),
        Kind(
            "draft_policy", "graftwork_draft_policies", "speculative_draft_policy", "draft policy"
        ),
        Kind("policy", "graftwork_scheduling_policies", "schedule_policy", "scheduling policy"),
        Kind("balancer", "graftwork_balancers", "load_balance_method", "balancer"),
        Kind("launcher", "graftwork_launchers", "rank_launcher", "rank launcher"),
        Kind("exchange", "graftwork_token_exchanges", "moe_a2a_backend", "token exchange"),
        Kind("trainer_group", "graftwork_trainer_groups", None, "trainer group"),
        Kind("cache", "graftwork_prefix_caches", "cache_backend", "prefix cache"),
        Kind("tier", "graftwork_cache_tiers", None, "cache tier"),
        Kind("storage", "graftwork_page_storages", None, "page storage"),
        Kind(
            "transfer", "graftwork_kv_transfers", "disaggregation_transfer_backend", "KV transfer"
        ),
        Kind("loader", "graftwork_loaders", "load_format", "loader"),
        Kind("model", "graftwork_models", "model_impl", "model"),
        Kind("pooler", "graftwork_poolers", "pooler", "pooler"),
        Kind("quantization", "graftwork_quantizations", "quantization", "quantization"),
        Kind("lora", "graftwork_lora_backends", "lora_backend", "LoRA backend"),
        Kind("media", "graftwork_media_processors", "media_processor", "media processor"),
        Kind("tokenizer", "graftwork_tokenizers", "tokenizer_backend", "tokenizer"),
        Kind("detokenizer", "graftwork_detokenizers", "detokenizer_backend", "detokenizer"),
        Kind("grammar", "graftwork_grammar_backends", "grammar_backend", "grammar backend"),
        Kind("tool_parser", "graftwork_tool_parsers", "tool_call_parser", "tool-call parser"),
        Kind(
            "reasoning_parser",
            "graftwork_reasoning_parsers",
            "reasoning_parser",
            "reasoning parser",
        ),
        Kind("middleware", "graftwork_middleware", None, "middleware"),
        Kind("observer", "graftwork_observers", None, "observer"),
        Kind("profiler", "graftwork_profilers", "profiler_backend", "profiler"),
        Kind("routes", "graftwork_routes", None, "set of routes"),
        Kind("command", "graftwork_commands", None, "command"),
    )
}
