"""Weights saved as a model holds them, which fit only the providers that prepared them."""

from typing import Any

from graftwork.api import ConfigurationError, ModelConfig, Prepared
from graftwork.registry import Setup
from graftwork.registry.options import declared_options
from graftwork.registry.settings import ReplicaOptions


def follow_prepared(setup: Setup, config: ModelConfig) -> Setup:
    """The setup that chooses those providers. A checkpoint gets to set no other option."""
    if not (prepared := config.prepared):
        return setup
    chosen: dict[str, Any] = {"model_impl": prepared.model_impl}
    if prepared.quantization:
        own = _options_of(setup, prepared.quantization).keys() & prepared.quantization_options
        chosen["quantization"] = prepared.quantization
        chosen |= {name: prepared.quantization_options[name] for name in own}
    for kind, name in (("model", prepared.model_impl), ("quantization", prepared.quantization)):
        if (named := setup.named(kind)) and named.name != name:
            raise ConfigurationError(
                f"These weights were not saved for the {named}. Leave {named.kind.option} unset."
            )
    following = Setup({**setup.given, **chosen})
    following.built = setup.built
    return following


def in_use(setup: Setup) -> Prepared:
    """The providers of the model that has been built."""
    built, layout = dict(setup.built), setup.get(ReplicaOptions)
    quantization = built.get("quantization")
    return Prepared(
        model_impl=built["model"],
        quantization=quantization,
        quantization_options=_options_of(setup, quantization) if quantization else {},
        tp_size=layout.tp_size,
        pp_size=layout.pp_size,
    )


def fits(saved: Prepared, setup: Setup) -> bool:
    used = in_use(setup)
    return (saved.model_impl, saved.quantization) == (used.model_impl, used.quantization)


def _options_of(setup: Setup, quantization: str) -> dict[str, Any]:
    options, values = setup.lookup("quantization", quantization).provider.options, setup.values()
    return {o.name: values[o.name] for o in declared_options(options)} if options else {}
