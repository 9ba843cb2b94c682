"""What all nodes must have in common, as short texts by name."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import importlib_metadata
import msgspec

from graftwork.api.urls import without_credentials
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader
from graftwork.registry.options import declared_options
from graftwork.registry.settings import CORE_OPTIONS, FrontendOptions, HookOptions, ProviderOptions

Facts = dict[str, str]

_FREE_KINDS = {
    *("balancer", "command", "detokenizer", "launcher", "loader", "middleware", "observer"),
    *("reasoning_parser", "routes", "tokenizer", "tool_parser"),
}
_FREE_OPTIONS = {
    # Each machine has its own. The checkpoint is compared by what it holds.
    *("base_gpu_id", "cache_dir", "dist_timeout", "download_dir", "mem_fraction_static"),
    *("disaggregation_host", "log_level", "model_path", "revision", "show_progress"),
    "watchdog_timeout",
    # Node 0's values hold.
    *("detokenizer_backend", "reasoning_parser", "served_model_name", "tokenizer_backend"),
    *("random_seed", "tool_call_parser"),
    *(option.name for cls in (FrontendOptions, HookOptions) for option in declared_options(cls)),
} - {"enable_return_hidden_states"}
_LONGEST = 80
_MOST_SHOWN = 8


def of_program(setup: Setup) -> Facts:
    """Options that keep their defaults are left out, as a node need not have every plugin."""
    facts = {
        f"the version of {name}": importlib_metadata.version(name).partition("+")[0]
        for name in ("graftwork-core", "torch")
    }
    plugins = (e.provider.options for e in setup.registry if e.kind.name not in _FREE_KINDS)
    for options_class in (*CORE_OPTIONS, *filter(None, plugins)):
        for option in declared_options(options_class):
            value = getattr(setup.get(options_class), option.name)
            is_auto = options_class is ProviderOptions and value == "auto"
            is_unset = is_auto or value == option.default
            if not is_unset and option.name not in _FREE_OPTIONS:
                facts[option.name] = "given" if option.is_secret else _shown(value)
    return facts | {"device": _shown(setup.platform.name)}


def of_checkpoint(setup: Setup) -> Facts:
    loader = open_loader(setup)[1]
    # Keys that begin with an underscore say where the config was read from.
    config = {key: value for key, value in loader.config().values.items() if key[:1] != "_"}
    facts = {f"the checkpoint's {key}": _shown(value) for key, value in config.items()}
    return facts | {f"the file {name}": text for name, text in loader.fingerprints().items()}


def differences(ours: Facts, others: Mapping[int, Facts]) -> list[str]:
    found = [
        f"{name} is {ours.get(name, 'unset')} on node 0 "
        f"and {facts.get(name, 'unset')} on node {node}"
        for node, facts in sorted(others.items())
        for name in ours | facts
        if ours.get(name) != facts.get(name)
    ]
    hidden = len(found) - _MOST_SHOWN
    return [*found[:_MOST_SHOWN], f"and {hidden} more"] if hidden > 0 else found


def _shown(value: Any) -> str:
    encoded = msgspec.json.encode(value, enc_hook=_name_of, order="sorted")
    text = encoded.decode()
    if len(text) > _LONGEST or without_credentials(text) != text:
        return f"a value with the hash {sha256(encoded).hexdigest()[:12]}"
    return text


def _name_of(value: object) -> str:
    """A plugin may be given as a module on one node and by name on another."""
    return getattr(value, "__name__", None) or str(value)
