"""Chooses and builds the provider that reads or makes packed weights."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from graftwork.api import (
    Capability,
    ConfigurationError,
    Kernels,
    Model,
    ModelConfig,
    ModelContext,
    QuantizationContext,
    StoredTensor,
)
from graftwork.registry import Entry, Setup


def choose_quantization(setup: Setup, model: Entry, config: ModelConfig) -> Entry | None:
    entry = setup.named("quantization")
    if config.quantization:
        method = str(config.quantization.get("quant_method") or "an unnamed method")
        entry = entry or setup.choose("quantization", subject=method)
        if not entry.handles(method):
            raise ConfigurationError(
                f"The checkpoint is already quantized with {method}, which the {entry} can't read. "
                "Leave quantization unset."
            )
    if entry and Capability.QUANTIZATION not in model.provider.capabilities:
        raise ConfigurationError(
            f"The {model} can't run {config.architecture} with the {entry}. Use plain weights."
        )
    return entry


def require_adaptable(setup: Setup, entry: Entry, config: ModelConfig) -> None:
    """It is shown no tensors, since to list them may take a download or a calibration."""
    hollow = QuantizationContext(
        device=torch.device("meta"), dtype=torch.float32, settings=config.quantization
    )
    if not setup.build(entry, hollow).takes_adapters:
        raise ConfigurationError(
            f"With these settings the {entry} rescales the channels between layers, so no LoRA "
            "adapter fits. Leave enable_lora and lora_paths unset and merge the adapter before "
            "quantizing, or quantize in another way."
        )


def with_quantization(
    setup: Setup, entry: Entry, model: Entry, context: ModelContext
) -> ModelContext:
    settings = context.config.quantization
    # Some 8-bit checkpoints say nothing of it in their config, and rely on the user to.
    is_packed = bool(settings) or any(
        tensor.dtype.startswith(("int8", "float8"))
        for tensor in context.config.stored_tensors().values()
    )
    own = QuantizationContext(
        device=context.device,
        dtype=context.dtype,
        settings=settings,
        stored=_stored_by_model_name(setup, model, context) if is_packed else {},
    )
    return replace(context, quantization=setup.build(entry, own))


def require_packed(entry: Entry, context: ModelContext) -> None:
    """Refuse a request to pack weights that came to nothing."""
    if not context.config.quantization and not context.packed:
        raise ConfigurationError(
            f"The {entry} can pack none of this model's weights, since their sizes don't divide "
            "into its groups. Leave quantization unset."
        )


def _stored_by_model_name(
    setup: Setup, entry: Entry, context: ModelContext
) -> Mapping[str, StoredTensor]:
    """Only a model knows its names, and they are needed to build it. So a hollow one is asked."""
    hollow = ModelContext(
        config=context.config,
        context_length=context.context_length,
        device=torch.device("meta"),
        dtype=context.dtype,
        kernels=Kernels(replace(context.kernels.context, fallback=None)),
        is_embedding=context.is_embedding,
        takes_images=context.takes_images,
    )
    model: Model = setup.build(entry, hollow)
    named = (
        (model.weight_name(n), tensor) for n, tensor in context.config.stored_tensors().items()
    )
    return {name: tensor for name, tensor in named if name is not None}
