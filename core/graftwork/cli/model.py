"""Loads a model for a command, with no loop or KV pool around it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from graftwork.api import ConfigurationError, LoadedModel, PlatformContext, Stage
from graftwork.assembly.providers import Assembly
from graftwork.frontend.server_args import engine_options
from graftwork.registry import Setup
from graftwork.registry.conflicts import refuse_conflicts
from graftwork.registry.loading import open_loader, open_tokenizer
from graftwork.registry.prepared import follow_prepared, in_use
from graftwork.registry.settings import (
    FrontendOptions,
    ModelOptions,
    ProcessOptions,
    ReplicaOptions,
)
from graftwork.runner.part import Part, Unconnected, asks_for_exchange
from graftwork.runner.weights import load_weights


@contextmanager
def load_model(options: Mapping[str, Any], rank: int) -> Iterator[LoadedModel]:
    setup = Setup(engine_options(None, options))
    refuse_conflicts(setup)
    part = _part(setup, rank)
    _, loader = open_loader(setup)
    config = loader.config()
    # The weights may be meant for another machine, so this one's liking doesn't count.
    if setup.get(ModelOptions).dtype == "auto" and config.dtype in ("float16", "bfloat16"):
        setup = Setup({**setup.given, "dtype": config.dtype})
    setup = follow_prepared(setup, config)
    tokenizer = None if setup.get(FrontendOptions).skip_tokenizer_init else open_tokenizer(setup)
    platform = setup.build(setup.platform, PlatformContext())
    with platform.activate(), torch.inference_mode():
        model = Assembly(setup, part).model(platform, config)
        load_weights(model, loader, bool(setup.get(ProcessOptions).show_progress))
        yield LoadedModel(context=model.context, prepared=in_use(setup), tokenizer=tokenizer)


def _part(setup: Setup, rank: int) -> Part:
    layout = setup.get(ReplicaOptions)
    if layout.ep_size * layout.num_partners > 1 or asks_for_exchange(setup):
        raise ConfigurationError(
            "Without an engine, only tp_size and pp_size can split a model. Leave out ep_size, "
            "moe_a2a_backend and DP attention."
        )
    stage, place = divmod(rank, layout.tp_size)
    ranks = Unconnected(place, layout.tp_size) if layout.tp_size > 1 else None
    return Part(ranks=ranks, stage=Stage(index=stage, count=layout.pp_size))
