"""Puts a runner together from its stages."""

from functools import partial

import torch

from graftwork.api import (
    AttentionContext,
    Capability,
    KVLayout,
    LogitProcessorContext,
    Model,
    Platform,
)
from graftwork.assembly.providers import Assembly
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.early import EarlyRunner
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.grammars.masks import Masks
from graftwork.runner.hidden import HiddenStates
from graftwork.runner.images import ImageStage
from graftwork.runner.input_embeds import InputEmbeds
from graftwork.runner.inputs import StepInputs
from graftwork.runner.pooling import PoolingModel, PoolingStage
from graftwork.runner.recurrence import RecurrentStates
from graftwork.runner.replay import Replayer
from graftwork.runner.rows import RowTables
from graftwork.runner.runner import Runner
from graftwork.runner.sampling.processors import Processors
from graftwork.runner.sampling.stage import SamplingStage
from graftwork.runner.sizing import Sizes


def build_router(
    assembly: Assembly,
    platform: Platform,
    tables: RowTables,
    replayer: Replayer,
    model: Model,
    sizes: Sizes,
) -> AttentionRouter:
    dtype = model.context.dtype
    layout = KVLayout(page_size=sizes.page_size, dtype=assembly.kv_dtype(dtype) or dtype)
    return AttentionRouter(
        model.context.attention_layers,
        lambda phase, spec: assembly.attention(
            AttentionContext(
                platform=platform,
                phase=phase,
                spec=spec,
                dtype=dtype,
                layout=layout,
                page_table=tables.pages[sizes.group_of(spec)],
                max_requests=sizes.max_requests,
                max_tokens=sizes.max_tokens if phase == "prefill" else sizes.max_requests,
                deterministic=assembly.deterministic,
            )
        ),
        dtype,
        layout,
        tables.pages,
        replayer,
        sizes,
    )


def build_runner(
    assembly: Assembly, platform: Platform, model: Model, sizes: Sizes, grammars: GrammarLibrary
) -> Runner:
    vocab_size = model.context.config.vocab_size
    replayer = Replayer()
    tables = RowTables(platform, sizes, vocab_size)
    inputs = StepInputs(platform, tables.pages, sizes.page_size, sizes.max_tokens)
    attention = build_router(assembly, platform, tables, replayer, model, sizes)
    sampler, capabilities = assembly.sampler(platform, vocab_size)
    recordable = Capability.RECORDABLE in capabilities
    context = LogitProcessorContext(platform=platform, vocab_size=vocab_size)
    processors = Processors(platform, partial(assembly.logit_processor, context))
    masks = Masks(platform, sampler, grammars)
    sampling = SamplingStage(
        platform, sampler, recordable, tables, inputs.last_tokens, replayer, masks, processors
    )
    hidden_states = HiddenStates(platform, assembly.returns_hidden_states)
    pooling = (
        PoolingStage(platform, model, sizes.max_requests)
        if isinstance(model, PoolingModel)
        else None
    )
    encoder = model.image_encoder
    images = ImageStage(platform, encoder, model.context, sizes) if encoder else None
    states = RecurrentStates(platform, model.context, replayer, sizes) if model.recurrent else None
    stage = model.context.stage
    build = Runner if stage.is_last else partial(EarlyRunner, result=_stream(model, sizes))
    return build(
        platform,
        model,
        tables,
        inputs,
        attention,
        sampling,
        replayer,
        hidden_states,
        InputEmbeds(platform, model),
        pooling,
        images,
        states,
        carried=None if stage.is_first else _stream(model, sizes),
    )


def _stream(model: Model, sizes: Sizes) -> torch.Tensor:
    dtype, device = model.context.dtype, model.context.device
    return torch.zeros(sizes.max_tokens, model.hidden_size, dtype=dtype, device=device)
