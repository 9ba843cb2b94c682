"""The part of a model that one process holds, and what a model must be able to do for that."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from graftwork.api import (
    Capability,
    ConfigurationError,
    EngineError,
    ModelConfig,
    ModelContext,
    Ranks,
    Stage,
)
from graftwork.api.exchange import ExpertGroup
from graftwork.layers import MixtureOfExperts
from graftwork.registry import Entry, Setup
from graftwork.registry.settings import ReplicaOptions

logger = logging.getLogger("graftwork")


@dataclass(frozen=True, kw_only=True)
class Part:
    """By default, the whole. `ModelContext` and `TierContext` explain the fields."""

    ranks: Ranks | None = None
    expert_group: ExpertGroup | None = None
    stage: Stage = field(default_factory=Stage)
    leads: bool = True
    num_ranks: int = 1
    least: Callable[[Sequence[int]], list[int]] = list
    gather: Callable[[str], Sequence[str]] = lambda text: [text]

    def check(self, model: Entry, config: ModelConfig) -> None:
        needs = {
            "tp_size": (self.ranks or self.expert_group) and Capability.SHARDING,
            "pp_size": self.stage.count > 1 and Capability.STAGES,
        }
        for option, capability in needs.items():
            if capability and capability not in model.provider.capabilities:
                raise ConfigurationError(
                    f"The {model} can't split {config.architecture} over ranks. Leave {option} at "
                    "1, and use dp_size for more devices."
                )

    def check_states(self, context: ModelContext) -> None:
        """The stages must agree on whether there is recurrent state to keep."""
        has_some = bool(context.recurrent_layers)
        if self.stage.count > 1 and not any(self.least([has_some, not has_some])):
            raise ConfigurationError(
                f"With pp_size={self.stage.count}, a stage of {context.config.architecture} has no "
                "recurrent layer. Lower pp_size."
            )

    def check_experts(self, setup: Setup, context: ModelContext) -> None:
        """That the options for experts have something to work on."""
        layout, architecture = setup.get(ReplicaOptions), context.config.architecture
        if self.leads and layout.enable_dp_attention and layout.dp_size == 1:
            logger.warning("enable_dp_attention has no effect, as dp_size is 1.")
        [has_none] = self.least([not (self.expert_group and expert_layers(context))])
        if not has_none:
            return
        if layout.ep_size > 1:
            raise ConfigurationError(f"{architecture} has no experts. Leave ep_size at 1.")
        if self.leads and layout.num_partners > 1:
            logger.warning("%s has no experts to share. dp_size alone is faster.", architecture)
        if self.leads and asks_for_exchange(setup):
            logger.warning("moe_a2a_backend has no effect, as no experts lie on other ranks.")


@dataclass
class Unconnected(Ranks):
    """For a part that is built only to be checked or saved."""

    rank: int
    size: int

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise EngineError("A rank that is built alone can't run.")

    all_reduce = all_gather = all_to_all = _refuse


def asks_for_exchange(setup: Setup) -> bool:
    """To name the default is to say nothing."""
    return setup.named("exchange") not in (None, *setup.preferred("exchange")[:1])


def expert_layers(context: ModelContext) -> list[MixtureOfExperts]:
    """In the order in which they run."""
    return [block for block in context.adaptable if isinstance(block, MixtureOfExperts)]
