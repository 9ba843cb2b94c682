"""What `--dry-run` checks of the engine: all that needs neither weights nor the device."""

from collections.abc import Mapping
from typing import Any

from graftwork.api import ConfigurationError, TokenizerContext
from graftwork.cli.flags import Reading
from graftwork.frontend.sampling import parse_preferred
from graftwork.registry import Setup
from graftwork.registry.kinds import KINDS
from graftwork.registry.settings import (
    FrontendOptions,
    HookOptions,
    ModelOptions,
    SchedulingOptions,
)
from graftwork.runner.assembly import Assembly


def check_engine(options: Mapping[str, Any], reading: Reading) -> None:
    """Add to the reading's problems. One hides another only if that depends on it."""
    with reading.noting_problems():
        setup = Setup(options)
        model, frontend = setup.get(ModelOptions), setup.get(FrontendOptions)
        for kind in KINDS.values():
            if kind.option and not (frontend.skip_tokenizer_init and "tokenizer" in kind.name):
                with reading.noting_problems():
                    setup.require([kind.name])
        hooks = setup.get(HookOptions)
        for hook, names in (("middleware", hooks.middleware), ("observer", hooks.observers)):
            with reading.noting_problems():
                setup.enabled(hook, names)
        for phase in ("prefill", "decode", "deterministic"):
            if (name := options.get(f"{phase}_attention_backend")) not in (None, "auto"):
                with reading.noting_problems():
                    setup.lookup("attention", name)
        with reading.noting_problems():
            parse_preferred(frontend.preferred_sampling_params)
        with reading.noting_problems():
            Assembly(setup).policy_entry(setup.get(SchedulingOptions).enable_priority_scheduling)
        if not model.model_path:
            return
        with reading.noting_problems():
            _check_model(setup)
        if not frontend.skip_tokenizer_init:
            source = model.source(frontend.tokenizer_path)
            entry = setup.choose("tokenizer", subject=source.path)
            setup.build(entry, TokenizerContext(source=source))


def _check_model(setup: Setup) -> None:
    config = Assembly(setup).loader().config()
    setup.choose("model", subject=config.architecture)
    length = setup.get(ModelOptions).context_length
    if length and length > config.max_length:
        raise ConfigurationError(
            f"context_length={length} is past the model's limit of {config.max_length}. Lower it."
        )
