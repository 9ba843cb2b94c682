"""Core's own options, in groups by owner. Plugins declare theirs in the same way."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from graftwork.api import Source, option


@dataclass(frozen=True)
class ModelOptions:
    """The model."""

    model_path: str = option("", "A checkpoint directory, a Hub id or a URL.", aliases=("model",))
    revision: str | None = option(None, "The Hub branch, tag or commit.")
    download_dir: str | None = option(None, "Where Hub downloads are kept.")
    trust_remote_code: bool = option(False, "Allow code that comes with the checkpoint to run.")
    served_model_name: str | None = option(None, "The name that clients see, if not the path.")
    is_embedding: bool = option(
        False, "Encode instead of generating. Encoders and classifiers always do."
    )
    enable_multimodal: bool | None = option(
        None, "Take images. Default: on if the model can. Off, its vision tower isn't loaded."
    )
    disable_multimodal: bool = option(False, "The same as enable_multimodal=False.")
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = option(
        "auto", "The type of weights and activations. The platform decides what auto means."
    )
    kv_cache_dtype: Literal["auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "The type of cached keys and values. auto is the model's."
    )
    context_length: int | None = option(
        None, "Prompt plus output must stay below this. Default: the model's limit.", minimum=2
    )
    cpu_offload_gb: float = option(
        0.0, "GiB of layer weights to keep in pinned host memory, not on the device.", minimum=0
    )
    json_model_override_args: str | dict[str, Any] = option(
        "{}", "A JSON object whose keys replace those of the model's config."
    )
    random_seed: int | None = option(
        None, "Seeds requests that bring no seed, random policies and dummy weights.", minimum=0
    )

    def source(self, path: str | None = None) -> Source:
        return replace(
            Source.of(path or self.model_path),
            revision=self.revision,
            download_dir=self.download_dir,
            trust_remote_code=self.trust_remote_code,
        )


@dataclass(frozen=True)
class FrontendOptions:
    """Requests and results."""

    tokenizer_path: str | None = option(None, "Where the tokenizer is, if not with the model.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: ids in, ids out.")
    stream_interval: int = option(1, "Tokens between two chunks of a stream.", minimum=1)
    incremental_streaming_output: bool = option(
        False, "Stream what is new instead of all so far.", aliases=("stream_output",)
    )
    allow_auto_truncate: bool = option(False, "Cut a request that is too long to fit.")
    max_n: int = option(1024, "The largest `n` of a request.", minimum=1, maximum=2**18)
    max_stops: int = option(32, "The most in a request's `stop`, or its `stop_regex`.", minimum=0)
    max_image_memory_mb: int = option(
        4096, "MiB of resized pixels that live requests may hold. Others are refused.", minimum=1
    )
    preferred_sampling_params: str | dict[str, Any] | None = option(
        None, "A JSON object of defaults for the sampling parameters."
    )
    enable_return_hidden_states: bool = option(False, "Let requests ask for hidden states.")
    enable_custom_logit_processor: bool = option(
        False, "Let requests bring a CustomLogitProcessor, and so run any code in the engine."
    )


@dataclass(frozen=True)
class MemoryOptions:
    """The KV pool."""

    mem_fraction_static: float | None = option(
        None,
        "The share of the device's memory for weights and KV. Default: measured.",
        minimum=0.01,
        maximum=1,
    )
    max_total_tokens: int | None = option(None, "An upper bound on the pool's tokens.", minimum=1)
    page_size: int | None = option(
        None, "Tokens in a KV page, which is also the unit of prefix reuse.", minimum=1
    )
    swa_full_tokens_ratio: float | None = option(
        None,
        "The tokens in the sliding layers' pool, as a share of the main pool's. Default: by model.",
        minimum=0.001,
        maximum=1,
    )
    disable_hybrid_swa_memory: bool = option(
        False, "Keep one pool for all layers, so that sliding ones free no page early."
    )
    max_mamba_cache_size: int | None = option(
        None, "How many requests hold recurrent state, and so run, at once.", minimum=1
    )
    mamba_full_memory_ratio: float | None = option(
        None,
        "The most memory for recurrent state, as a multiple of that for KV, unless a number of "
        "requests is given. Default: 0.9.",
        minimum=0.001,
        maximum=1000,
    )


@dataclass(frozen=True)
class SchedulingOptions:
    """What runs in each step."""

    max_running_requests: int | None = option(None, "How many requests run at once.", minimum=1)
    max_queued_requests: int | None = option(
        None, "How many more may wait. Others are refused. Default: no limit.", minimum=0
    )
    prefill_max_requests: int | None = option(
        None, "How many prompts one step may read. Default: no limit.", minimum=1
    )
    prefill_only_one_req: bool = option(False, "The same as prefill_max_requests=1.")
    chunked_prefill_size: int | None = option(
        None, "Prompt tokens in a step; -1 never splits a prompt.", minimum=-1
    )
    max_prefill_tokens: int = option(
        16384, "A further bound on them; one longer unsplit prompt still runs.", minimum=1
    )
    enable_mixed_chunk: bool | None = option(
        None, "Keep decoding in steps that read prompts. Default: on if the platform can."
    )
    disable_overlap_schedule: bool = option(False, "Finish each step before planning the next.")
    schedule_conservativeness: float = option(
        1.0, "Scales the KV held back for output. Higher means fewer retractions.", minimum=0
    )
    enable_priority_scheduling: bool = option(False, "Run requests of larger priority first.")
    schedule_low_priority_values_first: bool = option(False, "Make smaller priorities win.")
    priority_scheduling_preemption_threshold: int = option(
        10, "A waiting request displaces those that it outranks by more than this.", minimum=0
    )


@dataclass(frozen=True)
class ReplicaOptions:
    """Replicas, their ranks and their devices."""

    tp_size: int = option(
        1,
        "How many ranks each replica's weights and KV are split over, each with a device.",
        aliases=("tensor_parallel_size",),
        minimum=1,
        maximum=256,
    )
    pp_size: int = option(
        1,
        "How many stages each replica's layers are dealt to, each with `tp_size` ranks.",
        aliases=("pipeline_parallel_size",),
        minimum=1,
        maximum=256,
    )
    dp_size: int = option(
        1,
        "How many replicas serve, each with its own devices, weights and scheduler.",
        aliases=("data_parallel_size",),
        minimum=1,
        maximum=256,
    )
    ep_size: int = option(
        1,
        "Into how many sets a layer's experts are dealt, among the `tp_size` ranks.",
        aliases=("expert_parallel_size", "ep"),
        minimum=1,
    )
    attn_dp_size: int = option(
        1,
        "Into how many replicas the `tp_size` ranks are divided, which share only their experts.",
        aliases=("attention_data_parallel_size",),
        minimum=1,
    )
    enable_dp_attention: bool = option(False, "Have `dp_size` mean `attn_dp_size`.")
    base_gpu_id: int = option(0, "The first rank's device, among the visible ones.", minimum=0)
    gpu_id_step: int = option(
        1, "From one rank's device to the next one's. With 0 they share one.", minimum=0
    )

    @property
    def num_partners(self) -> int:
        """The replicas that share one set of experts, and so take their steps together."""
        return self.attn_dp_size * (self.dp_size if self.enable_dp_attention else 1)

    @property
    def num_replicas(self) -> int:
        return self.dp_size * self.attn_dp_size

    @property
    def num_ranks(self) -> int:
        """Those of one replica."""
        return self.tp_size // self.num_partners * self.pp_size

    @property
    def is_split(self) -> bool:
        """Whether a process holds only a part of the model."""
        return self.tp_size * self.pp_size > 1

    @property
    def device_indices(self) -> tuple[int, ...]:
        """Those of the first replica's ranks, then the second's, and so on."""
        count = self.num_replicas * self.num_ranks
        return tuple(self.base_gpu_id + index * self.gpu_id_step for index in range(count))


@dataclass(frozen=True)
class DisaggregationOptions:
    """Reading prompts on one server and generating on another."""

    disaggregation_mode: Literal["null", "prefill", "decode"] = option(
        "null", "The half of each request that this server does; null does both."
    )
    disaggregation_host: str | None = option(
        None, "The one address that KV transfers listen on. Default: --host, or 127.0.0.1."
    )
    disaggregation_bootstrap_port: int = option(
        8998,
        "A prefill server's port for decode servers; each further replica takes the next.",
        minimum=0,
        maximum=65535,
    )
    disaggregation_timeout: float = option(
        300.0,
        "Seconds that a request may wait for its other half, and then for its KV.",
        minimum=0.001,
    )
    disaggregation_buffer_mb: int | None = option(
        None,
        "MiB of host memory for KV on its way. Default: 4096, but no less than the longest "
        "prompt needs, and no more than the KV pool has.",
        minimum=1,
    )

    @property
    def role(self) -> Literal["prefill", "decode"] | None:
        return None if self.disaggregation_mode == "null" else self.disaggregation_mode


@dataclass(frozen=True)
class ProviderOptions:
    """Which provider serves each part. Unset or `auto` leaves the choice to the platform."""

    device: str | None = option(None, "The hardware platform.")
    attention_backend: str | None = option(None, "Attention, for both phases.")
    prefill_attention_backend: str | None = option(None, "Attention for prompts.")
    decode_attention_backend: str | None = option(None, "Attention for decoding.")
    kernel_backend: str | None = option(None, "The kernels that are asked first for each op.")
    moe_runner_backend: str | None = option(None, "The kernels for expert layers, if others.")
    moe_a2a_backend: str | None = option(None, "How tokens reach the experts of other ranks.")
    sampling_backend: str | None = option(None, "The sampler.")
    speculative_algorithm: str | None = option(None, "What drafts tokens. Unset, nothing does.")
    speculative_draft_policy: str | None = option(None, "What decides how many a step drafts.")
    schedule_policy: str | None = option(None, "The order in which waiting requests start.")
    load_balance_method: str | None = option(None, "How a replica is chosen for each request.")
    rank_launcher: str | None = option(None, "What starts the ranks, if a replica has several.")
    disaggregation_transfer_backend: str | None = option(
        None, "What carries KV from a prefill server to a decode server."
    )
    cache_backend: str | None = option(None, "The prefix cache.")
    load_format: str | None = option(None, "The checkpoint loader.")
    model_impl: str | None = option(None, "The model's implementation.")
    pooler: str | None = option(
        None, "What makes the vectors of a model that embeds or classifies."
    )
    quantization: str | None = option(
        None, "How to pack plain weights as they load. A quantized checkpoint needs no such flag."
    )
    lora_backend: str | None = option(None, "What keeps and applies LoRA adapters.")
    media_processor: str | None = option(None, "What reads and prepares images.")
    tokenizer_backend: str | None = option(None, "The tokenizer.")
    detokenizer_backend: str | None = option(None, "The detokenizer.")
    grammar_backend: str | None = option(None, "What enforces grammars; `none` refuses them.")
    profiler_backend: str | None = option(None, "What records steps for start_profile.")
    tool_call_parser: str | None = option(
        None, "How tool calls are read. `auto` goes by the chat template; unset reads none."
    )
    reasoning_parser: str | None = option(
        None, "How thinking is told from the answer. `auto` and unset are as for tool calls."
    )


@dataclass(frozen=True)
class HookOptions:
    """Middleware and observers, in order."""

    middleware: tuple[str, ...] = option((), "What inspects, rewrites or refuses each request.")
    observers: tuple[str, ...] = option((), "What is told of requests and of the loop's state.")


@dataclass(frozen=True)
class GrammarOptions:
    """Grammars and JSON schemas."""

    constrained_json_max_whitespace_cnt: int | None = option(
        None,
        "The longest run of whitespace in constrained JSON. Default: 16.",
        minimum=0,
        maximum=1024,
    )
    constrained_json_disable_any_whitespace: bool = option(False, "Allow no such whitespace.")
    constrained_json_whitespace_pattern: str | None = option(
        None, "A regular expression for each such run, instead of a bound."
    )
    grammar_compile_timeout: float = option(
        30.0, "Seconds that one grammar may take to compile.", minimum=0.001, maximum=86400
    )
    grammar_cache_mb: int = option(512, "MiB of compiled grammars to keep.", minimum=0)


@dataclass(frozen=True)
class SpeculationOptions:
    """Speculative decoding, which `speculative_algorithm` turns on."""

    speculative_num_steps: int | None = option(
        None, "The most drafts for a request in one step. Default: 7.", minimum=1, maximum=64
    )
    speculative_num_draft_tokens: int | None = option(
        None, "The same, plus one. If both are given, the lower holds.", minimum=2, maximum=65
    )
    speculative_eagle_topk: int = option(1, "Drafts are chains, so more only warns.", minimum=1)
    speculative_accept_threshold_single: float = option(
        1.0, "Accept any draft that is this likely. Below 1, outputs change.", minimum=0, maximum=1
    )
    speculative_accept_threshold_acc: float = option(
        1.0,
        "Divide a draft's chance of acceptance by this. Below 1, outputs change.",
        minimum=0,
        maximum=1,
    )


@dataclass(frozen=True)
class AdapterOptions:
    """LoRA adapters."""

    enable_lora: bool | None = option(None, "Take adapters. Default: on if lora_paths has any.")
    lora_paths: tuple[Any, ...] | dict[str, Any] = option(
        (), "Adapters to start with: PATH, NAME=PATH, or JSON with lora_name, lora_path and pinned."
    )

    @property
    def enabled(self) -> bool:
        return bool(self.enable_lora or self.lora_paths)


@dataclass(frozen=True)
class DeterminismOptions:
    """Results that don't depend on the batch."""

    enable_deterministic_inference: bool = option(
        False, "Give bit-equal tokens and logprobs however a request is batched, split or cached."
    )
    deterministic_attention_backend: str | None = option(
        None, "Attention for both phases in that mode."
    )


@dataclass(frozen=True)
class RolloutOptions:
    """Sharing the device with a trainer, and taking its weights."""

    enable_memory_saver: bool = option(False, "Allow release_memory_occupation.")
    enable_weights_cpu_backup: bool = option(
        False, "Keep released weights in host memory, and restore them on resuming."
    )
    weight_version: str = option("default", "What results call the weights until an update.")
    dist_timeout: float = option(
        300.0, "Seconds to wait for the other nodes, or members of a process group.", minimum=0.001
    )


@dataclass(frozen=True)
class ProcessOptions:
    """Plugins, processes and logs."""

    plugins: tuple[Any, ...] = option((), "Modules to register as plugins, by name or as objects.")
    disable_plugins: tuple[str, ...] = option((), "Installed plugins to hide.")
    in_process: bool = option(False, "Run the step loop on a thread instead of in a child process.")
    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", "The least severe messages to log."
    )
    show_progress: bool | None = option(
        None, "Draw bars while loading and during long batches. Default: on a terminal."
    )
    watchdog_timeout: float = option(
        300.0,
        "Seconds that one step may take before the engine is stopped. A call such as a weight "
        "update gets twice dist_timeout more.",
        minimum=0.001,
    )
    enable_profiler: bool = option(False, "Measure the time that each stage of a step takes.")
    cache_dir: str | None = option(
        None,
        "The one directory for compiled kernels and calibrated weights. Default: "
        "~/.cache/graftwork, and each GPU compiler's own.",
    )

    @property
    def cache_path(self) -> Path | None:
        return Path(self.cache_dir).expanduser().absolute() if self.cache_dir else None


CORE_OPTIONS: tuple[type, ...] = (
    ModelOptions,
    FrontendOptions,
    MemoryOptions,
    SchedulingOptions,
    ReplicaOptions,
    DisaggregationOptions,
    ProviderOptions,
    GrammarOptions,
    SpeculationOptions,
    AdapterOptions,
    HookOptions,
    DeterminismOptions,
    RolloutOptions,
    ProcessOptions,
)
