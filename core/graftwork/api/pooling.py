"""How a checkpoint turns a prompt's final hidden states into one vector."""

from dataclasses import dataclass
from typing import Literal

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["identity", "tanh", "sigmoid", "relu", "gelu"]


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A projection whose stored tensors are `<name>.weight` and `<name>.bias`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: Activation = "tanh"


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    modes: tuple[PoolingMode, ...] = ()
    """Their results are joined end to end. Empty leaves the choice to the kind of model."""
    steps: tuple[Dense | Literal["normalize"], ...] = ("normalize",)
    """What is then done to the vector, in order."""
    max_length: int | None = None
    """The default for `context_length`."""
    prefix: str = ""
    """Put before every text."""
    lower_case: bool = False

    labels: tuple[str, ...] = ()
    """A classifier's. Its vector is one logit for each."""
    label_activation: Literal["softmax", "sigmoid", "identity"] = "softmax"
    """From those logits to the labels' probabilities."""
    pair_activation: Literal["identity", "sigmoid", "tanh"] = "identity"
    """From those logits to a pair's score."""
    pad_token_id: int | None = None
    """A causal classifier reads the last token that is not this one."""
