"""What the front end is told once the loop can serve."""

from graftwork.assembly.device import DeviceHalf
from graftwork.assembly.providers import Assembly
from graftwork.registry import Setup
from graftwork.runner.pooling import PoolingModel
from graftwork.transport.messages import Limits, Ready


def ready(setup: Setup, assembly: Assembly, device: DeviceHalf, *, overlap: bool) -> Ready:
    model, scheduling, grammars = device.model, device.scheduling, device.grammars
    config = model.context.config
    resolved = assembly.resolved | (device.speculation.resolved if device.speculation else {})
    resolved |= {
        "grammar_backend": grammars.entry.name if grammars.entry else "none",
        "page_size": device.sizes.page_size,
        "max_running_requests": scheduling.max_running_requests,
        "chunked_prefill_size": scheduling.prompt_budget if scheduling.chunked else -1,
        "enable_mixed_chunk": scheduling.mixed,
        "disable_overlap_schedule": not overlap,
    }
    if group := model.context.expert_group:
        resolved["ep_size"] = group.ep_size
    return Ready(
        limits=Limits(
            vocab_size=config.vocab_size,
            context_length=model.context.context_length,
            pool_tokens=device.pool_tokens,
            embedding_width=device.runner.input_embeds.width,
            pooling=model.info if isinstance(model, PoolingModel) else None,
        ),
        architecture=config.architecture,
        model_type=str(config.values.get("model_type") or "") or None,
        takes_images=device.runner.images is not None,
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=dict(config.sampling_defaults),
        resolved=resolved,
        providers=sorted(setup.built),
    )
