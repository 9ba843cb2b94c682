"""What `--dry-run` checks of the engine: all that needs neither weights nor the device."""

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from graftwork.api import ConfigurationError, ModelConfig, Tokenizer
from graftwork.assembly.providers import Assembly, named_dtype
from graftwork.cli.flags import Reading
from graftwork.cli.hollow import NoDevice, check_model
from graftwork.frontend.intake.grammars import GrammarMenu
from graftwork.frontend.intake.sampling import check_preferred_ids, parse_preferred
from graftwork.frontend.parsers import Parsers
from graftwork.frontend.startup import end_token_ids
from graftwork.registry import Registry, Setup, catalog
from graftwork.registry.conflicts import find_conflicts
from graftwork.registry.grammars import grammar_backend
from graftwork.registry.kinds import KINDS
from graftwork.registry.loading import open_loader, open_tokenizer
from graftwork.registry.options import build_options, declared_options
from graftwork.registry.settings import (
    AdapterOptions,
    DisaggregationOptions,
    FrontendOptions,
    GrammarOptions,
    HookOptions,
    MemoryOptions,
    ModelOptions,
    ProcessOptions,
    ProviderOptions,
    ReplicaOptions,
    SchedulingOptions,
)
from graftwork.registry.setup import options_classes
from graftwork.runner.directories import writable_directory
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.sizing import choose_page_size

_BACKEND_OPTIONS = {
    "prefill_attention_backend": "attention",
    "decode_attention_backend": "attention",
    "deterministic_attention_backend": "attention",
    "kernel_backend": "kernels",
    "moe_runner_backend": "kernels",
    "sampling_backend": "sampler",
}


def check_engine(registry: Registry, options: Mapping[str, Any], reading: Reading) -> None:
    """Add to the reading's problems. One hides another only if that depends on it."""
    with reading.noting_problems():
        setup, platform = Setup(_sound_options(registry, options, reading)), None
        reading.problems += find_conflicts(setup)
        _check_names(setup, reading)
        if cache_dir := setup.get(ProcessOptions).cache_path:
            with reading.noting_problems():
                writable_directory(_nearest_existing(cache_dir), "cache_dir")
        with reading.noting_problems():
            platform = NoDevice(setup)
            choose_page_size(setup.get(MemoryOptions), platform.defaults)
        with reading.noting_problems():
            _check_pool_type(setup)
        with reading.noting_problems():
            parse_preferred(setup.get(FrontendOptions))
        with reading.noting_problems():
            Assembly(setup).policy_entry(setup.get(SchedulingOptions).enable_priority_scheduling)
        if setup.get(ModelOptions).model_path:
            _check_checkpoint(setup, platform, reading)


def _check_names(setup: Setup, reading: Reading) -> None:
    """Whether each provider that is needed or named can be used."""
    unneeded = _unneeded_kinds(setup)
    for kind in KINDS.values():
        with reading.noting_problems():
            if kind.name == "grammar":
                grammar_backend(setup)
            elif kind.name in unneeded:
                setup.named(kind.name)
            elif kind.name in ("balancer", "exchange", "launcher", "transfer"):
                setup.choose(kind.name)
            elif kind.option:  # These are chosen with the checkpoint.
                setup.require([kind.name])
    hooks = setup.get(HookOptions)
    for hook, names in (("middleware", hooks.middleware), ("observer", hooks.observers)):
        with reading.noting_problems():
            setup.enabled(hook, names)
    for option, kind_name in _BACKEND_OPTIONS.items():
        if (name := setup.given.get(option)) not in (None, "auto"):
            with reading.noting_problems():
                Assembly(setup).suitable([setup.lookup(kind_name, name)])
    for option in catalog.STORAGE_OPTIONS:
        with reading.noting_problems():
            if setup.named("tier") and (name := setup.values().get(option)):
                setup.lookup("storage", name)


def _unneeded_kinds(setup: Setup) -> set[str]:
    """A start can do without these, unless they are named or the checkpoint asks for them."""
    layout, has_text = setup.get(ReplicaOptions), not setup.get(FrontendOptions).skip_tokenizer_init
    is_needed = {
        "tokenizer": has_text,
        "detokenizer": has_text,
        "balancer": layout.num_replicas > 1,
        "launcher": layout.is_split,
        "exchange": layout.ep_size * layout.num_partners > 1,
        "transfer": setup.get(DisaggregationOptions).role,
        "lora": setup.get(AdapterOptions).enabled,
    }
    return {
        *("draft_policy", "media", "pooler", "profiler", "proposer", "quantization"),
        *("reasoning_parser", "tool_parser"),
        *(kind for kind, needed in is_needed.items() if not needed),
    }


def _check_checkpoint(setup: Setup, platform: NoDevice | None, reading: Reading) -> None:
    config = None
    with reading.noting_problems():
        config = _read_config(setup, reading)
        if platform:
            check_model(setup, platform, config, reading)
    tokenizer = None if setup.get(FrontendOptions).skip_tokenizer_init else open_tokenizer(setup)
    parsers = Parsers(setup, tokenizer)
    if config and setup.get(GrammarOptions).constrained_json_whitespace_pattern is not None:
        _check_grammars(setup, config, tokenizer, parsers)


def _sound_options(
    registry: Registry, options: Mapping[str, Any], reading: Reading
) -> dict[str, Any]:
    """Without those of a class that refuses its values, so that the others are still checked."""
    sound = dict(options)
    for options_class in options_classes(registry):
        try:
            build_options(options_class, options)
        except ConfigurationError as error:
            reading.problems.append(str(error))
            for option in declared_options(options_class):
                sound.pop(option.name, None)
    return sound


def _nearest_existing(directory: Path) -> Path:
    """A dry run creates nothing: it may be run by another user than the server is."""
    return next(place for place in (directory, *directory.parents) if os.path.exists(place))


def _check_pool_type(setup: Setup) -> None:
    """Only the device can tell what `dtype=auto` means, so that gets the benefit of the doubt."""
    assembly, providers = Assembly(setup), setup.get(ProviderOptions)
    wanted = setup.get(ModelOptions).dtype
    dtype = named_dtype("bfloat16" if wanted == "auto" else wanted)
    if not assembly.kv_dtype(dtype):
        return
    for kind, name in (
        ("kernels", providers.kernel_backend),
        ("attention", providers.prefill_attention_backend or providers.attention_backend),
        ("attention", providers.decode_attention_backend or providers.attention_backend),
    ):
        if name and (entry := setup.registry.find(kind, name)):
            assembly.suitable([entry], dtype)


def _read_config(setup: Setup, reading: Reading) -> ModelConfig:
    name, loader = open_loader(setup)
    config = loader.config()
    if not loader.has_weights():
        path = loader.context.source.path
        reading.problems.append(f"{path} holds no weights for load_format={name}. Choose another.")
    with suppress(ConfigurationError):  # It has been noted.
        preferred = parse_preferred(setup.get(FrontendOptions))
        with reading.noting_problems():
            check_preferred_ids(preferred, config.vocab_size)
    return config


def _check_grammars(
    setup: Setup, config: ModelConfig, tokenizer: Tokenizer | None, parsers: Parsers
) -> None:
    ends = end_token_ids(config.eos_token_ids, tokenizer, config.vocab_size)
    if vocabulary := GrammarMenu(setup, tokenizer, parsers, ends).vocabulary(config.vocab_size):
        with closing(GrammarLibrary(setup)) as library:
            library.set_vocabulary(vocabulary)
