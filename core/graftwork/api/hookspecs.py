"""The hooks. Each runs once at start-up, and returns or yields provider records."""

from collections.abc import Iterable

import pluggy

from graftwork.api.providers import PlatformProvider, Provider

hookspec = pluggy.HookspecMarker("graftwork")
hookimpl = pluggy.HookimplMarker("graftwork")


class Hooks:
    @hookspec
    def graftwork_platforms(self) -> Iterable[PlatformProvider]:
        """Hardware: `Platform` classes, named by `device`."""
        return ()

    @hookspec
    def graftwork_attention_backends(self) -> Iterable[Provider]:
        """`AttentionBackend` classes, named by `attention_backend` or for one phase."""
        return ()

    @hookspec
    def graftwork_kernels(self) -> Iterable[Provider]:
        """`Kernels` classes, named by `kernel_backend`."""
        return ()

    @hookspec
    def graftwork_samplers(self) -> Iterable[Provider]:
        """`Sampler` classes, named by `sampling_backend`."""
        return ()

    @hookspec
    def graftwork_logit_processors(self) -> Iterable[Provider]:
        """`LogitProcessor` classes, which a request names in `logit_processors`."""
        return ()

    @hookspec
    def graftwork_proposers(self) -> Iterable[Provider]:
        """`Proposer` classes, named by `speculative_algorithm`."""
        return ()

    @hookspec
    def graftwork_draft_policies(self) -> Iterable[Provider]:
        """`DraftPolicy` classes, named by `speculative_draft_policy`."""
        return ()

    @hookspec
    def graftwork_scheduling_policies(self) -> Iterable[Provider]:
        """`SchedulingPolicy` classes, named by `schedule_policy`."""
        return ()

    @hookspec
    def graftwork_balancers(self) -> Iterable[Provider]:
        """`Balancer` classes, which choose among replicas, named by `load_balance_method`."""
        return ()

    @hookspec
    def graftwork_prefix_caches(self) -> Iterable[Provider]:
        """`PrefixCache` classes, named by `cache_backend`."""
        return ()

    @hookspec
    def graftwork_cache_tiers(self) -> Iterable[Provider]:
        """`CacheTier` classes, each turned on by its `selected_by` option."""
        return ()

    @hookspec
    def graftwork_page_storages(self) -> Iterable[Provider]:
        """`PageStorage` classes, which a tier builds by name."""
        return ()

    @hookspec
    def graftwork_kv_transfers(self) -> Iterable[Provider]:
        """`KVTransfer` classes, named by `disaggregation_transfer_backend`."""
        return ()

    @hookspec
    def graftwork_loaders(self) -> Iterable[Provider]:
        """`Loader` classes, named by `load_format`."""
        return ()

    @hookspec
    def graftwork_models(self) -> Iterable[Provider]:
        """`Model` classes, chosen by the checkpoint's architecture or named by `model_impl`."""
        return ()

    @hookspec
    def graftwork_poolers(self) -> Iterable[Provider]:
        """`Pooler` classes, for models that embed or classify, named by `pooler`."""
        return ()

    @hookspec
    def graftwork_quantizations(self) -> Iterable[Provider]:
        """`Quantization` classes, chosen by the checkpoint's method or named by `quantization`."""
        return ()

    @hookspec
    def graftwork_lora_backends(self) -> Iterable[Provider]:
        """`LoraBackend` classes, named by `lora_backend`."""
        return ()

    @hookspec
    def graftwork_media_processors(self) -> Iterable[Provider]:
        """`MediaProcessor` classes, chosen by the architecture or named by `media_processor`."""
        return ()

    @hookspec
    def graftwork_tokenizers(self) -> Iterable[Provider]:
        """`Tokenizer` classes, named by `tokenizer_backend`."""
        return ()

    @hookspec
    def graftwork_detokenizers(self) -> Iterable[Provider]:
        """`Detokenizer` classes, named by `detokenizer_backend`."""
        return ()

    @hookspec
    def graftwork_grammar_backends(self) -> Iterable[Provider]:
        """`GrammarBackend` classes, named by `grammar_backend`."""
        return ()

    @hookspec
    def graftwork_tool_parsers(self) -> Iterable[Provider]:
        """`ToolParser` classes, named by `tool_call_parser`."""
        return ()

    @hookspec
    def graftwork_reasoning_parsers(self) -> Iterable[Provider]:
        """`ReasoningParser` classes, named by `reasoning_parser`."""
        return ()

    @hookspec
    def graftwork_token_exchanges(self) -> Iterable[Provider]:
        """`TokenExchange` classes, named by `moe_a2a_backend`."""
        return ()

    @hookspec
    def graftwork_launchers(self) -> Iterable[Provider]:
        """`Launcher` classes, named by `rank_launcher`."""
        return ()

    @hookspec
    def graftwork_trainer_groups(self) -> Iterable[Provider]:
        """`TrainerGroup` classes, named by the `backend` of `init_weights_update_group`."""
        return ()

    @hookspec
    def graftwork_middleware(self) -> Iterable[Provider]:
        """`Middleware` classes, which see each request first, in the order of `middleware`."""
        return ()

    @hookspec
    def graftwork_observers(self) -> Iterable[Provider]:
        """`Observer` classes, told of requests and steps, in the order of `observers`."""
        return ()

    @hookspec
    def graftwork_profilers(self) -> Iterable[Provider]:
        """`Profiler` classes, which serve `start_profile`, named by `profiler_backend`."""
        return ()

    @hookspec
    def graftwork_routes(self) -> Iterable[Provider]:
        """`Routes` classes of `graftwork_server.api`, served if `routes` names them."""
        return ()

    @hookspec
    def graftwork_commands(self) -> Iterable[Provider]:
        """`Command` classes, run as `graftwork NAME`."""
        return ()
