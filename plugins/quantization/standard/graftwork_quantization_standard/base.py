"""What the formats share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, TypeVar

import msgspec
import torch
from torch import Tensor

from graftwork.api import (
    ConfigurationError,
    Matrix,
    Packed,
    Quantization,
    QuantizationContext,
    Recipe,
)
from graftwork_quantization_standard import rounding
from graftwork_quantization_standard.reading import Reading
from graftwork_quantization_standard.schemes import Scheme

T = TypeVar("T")

# These say only how to round activations and KV, which is done without calibration or not at all.
_CALIBRATION = frozenset(
    [
        *(
            f"{activation}_{number}"
            for activation in ("input", "output", "q", "k", "v")
            for number in ("scale", "zero_point", "global_scale")
        ),
        *("activation_scale", "input_scale_ub"),
        *("kv_scale", "prob_scale", "k_bias", "v_bias"),
    ]
)


class Format(Quantization):
    packs_on_load: ClassVar[bool] = True
    """If not, it still packs the random weights of a dummy."""

    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        self.schemes: list[Scheme] = []
        """Those that the checkpoint may use. The first also packs plain weights."""
        if not context.settings and not self.packs_on_load:
            raise ConfigurationError(
                "That quantization reads checkpoints, but this one has no quantization_config. "
                "To pack plain weights as they load, set quantization to fp8, w8a8_int8 or int4."
            )

    def read(self, reading: Reading) -> Recipe | None:
        """None if the matrix is stored plain."""
        raise ConfigurationError("The checkpoint is already quantized. Leave quantization unset.")

    def recipe(self, matrix: Matrix) -> Recipe | None:
        if self.context.stored:
            return self.read(Reading(self.context, matrix))
        if matrix.role != "projection" or matrix.shape[-1] % 32 or not self.schemes:
            return None
        scheme, dtype = replace(self.schemes[0], reordered=False), self.context.dtype
        is_int4 = scheme.kind == "int" and scheme.bits <= 4  # Other scales are far smaller.
        packing = scheme.packing(matrix, dtype, is_int4 and dtype == torch.float16)

        def convert(weight: Tensor) -> Packed:
            weight = weight.mT if matrix.transposed else weight
            return rounding.pack(weight, scheme, packing, self.context.device)

        return Recipe(stored={matrix.name: matrix.plain_shape}, convert=convert, packing=packing)

    def skips(self, name: str) -> bool:
        # Those of a stack of experts extend its name, as in `down_proj_input_scale`.
        part = name.rpartition(".")[2].rpartition("_proj_")[2]
        return bool(self.context.stored) and part in _CALIBRATION


def parse(settings: Mapping[str, Any], schema: type[T], *overrides: Mapping[str, Any]) -> T:
    """A null counts as left out."""
    given = {k: v for layer in (settings, *overrides) for k, v in layer.items() if v is not None}
    try:
        return msgspec.convert(given, schema)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"quantization_config can't be served: {error}.") from None


def refuse(key: str, value: object, way_out: str) -> NoReturn:
    raise ConfigurationError(f"{key}={value} in quantization_config can't be served. {way_out}")
