"""Core's options that are each valid, but not together. A start and a dry run check the same."""

from collections.abc import Iterator

from graftwork.api import Capability, ConfigurationError
from graftwork.registry.nodes import node_conflicts
from graftwork.registry.settings import (
    AdapterOptions,
    DeterminismOptions,
    ModelOptions,
    ProcessOptions,
    ReplicaOptions,
    RolloutOptions,
    SchedulingOptions,
)
from graftwork.registry.setup import Setup


def refuse_conflicts(setup: Setup) -> None:
    if conflicts := list(find_conflicts(setup)):
        raise ConfigurationError("\n".join(conflicts))


def find_conflicts(setup: Setup) -> Iterator[str]:
    scheduling, rollouts = setup.get(SchedulingOptions), setup.get(RolloutOptions)
    if scheduling.chunked_prefill_size == 0:
        yield "chunked_prefill_size can't be 0. Use -1 to never split prompts."
    if scheduling.schedule_low_priority_values_first and not scheduling.enable_priority_scheduling:
        yield "schedule_low_priority_values_first needs enable_priority_scheduling."
    if scheduling.prefill_only_one_req and scheduling.prefill_max_requests not in (None, 1):
        yield "prefill_only_one_req and prefill_max_requests disagree. Give only one."
    if setup.get(ModelOptions).enable_multimodal and setup.get(ModelOptions).disable_multimodal:
        yield "enable_multimodal and disable_multimodal disagree. Give only one."
    if setup.get(AdapterOptions).lora_paths and setup.get(AdapterOptions).enable_lora is False:
        yield "lora_paths needs enable_lora, which is turned off. Give only one."
    if rollouts.enable_weights_cpu_backup and not rollouts.enable_memory_saver:
        yield "enable_weights_cpu_backup needs enable_memory_saver."
    yield from _layout_conflicts(setup)
    yield from node_conflicts(setup)
    if setup.get(ModelOptions).cpu_offload_gb and (
        Capability.HOST_MEMORY not in setup.platform.provider.capabilities
    ):
        yield f"The {setup.platform} can't do cpu_offload_gb. Leave it at 0."


def _layout_conflicts(setup: Setup) -> Iterator[str]:
    layout = setup.get(ReplicaOptions)
    if setup.get(ProcessOptions).in_process:
        if layout.is_split:
            yield "With tp_size or pp_size, each rank needs a process. Leave in_process out."
        elif layout.dp_size > 1:
            yield "With dp_size above 1, each replica needs a process. Leave in_process out."
    exchanges = layout.ep_size * layout.num_partners > 1 or setup.named("exchange")
    if exchanges and setup.get(DeterminismOptions).enable_deterministic_inference:
        yield (
            "With ep_size, moe_a2a_backend or DP attention, the sum of a token's experts isn't "
            "deterministic. Use tp_size alone, or turn off enable_deterministic_inference."
        )
    if layout.enable_dp_attention and layout.attn_dp_size > 1:
        yield "enable_dp_attention and attn_dp_size say the same. Give only one."
    partners = "dp_size" if layout.enable_dp_attention else "attn_dp_size"
    for name, size in (("ep_size", layout.ep_size), (partners, layout.num_partners)):
        if layout.tp_size % size:
            yield (
                f"{name}={size} divides up the ranks of tp_size, which is {layout.tp_size}. "
                f"Make tp_size a multiple of {size}."
            )
