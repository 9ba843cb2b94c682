"""The ways of storing a matrix that several formats share."""

from collections.abc import Sequence

from graftwork.api import ConfigurationError, Recipe
from graftwork_quantization_standard.bits import read_scales
from graftwork_quantization_standard.reading import EXPONENTS, FLOATS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import Scheme

_BYTES = {"int": "int8", "float": "float8_e4m3fn"}
_NARROW = ("int8", "uint8", "float8")


def has_bytes(reading: Reading) -> bool:
    """Either sign will do, so that a weight which has lost its scale isn't taken for plain."""
    if reading.has("weight_scale", "weight_scale_inv"):
        return True
    return reading.has("weight") and reading.stored("weight").dtype.startswith(_NARROW)


def read_bytes(reading: Reading, schemes: Sequence[Scheme], scale: str = "weight_scale") -> Recipe:
    """`weight` in int8 or e4m3, with its scales and perhaps zero points."""
    refuse_transposed(reading)
    scheme = reading.choose(schemes, lambda s: {scale: scale_shape(reading, scale, s)})
    shape, grid = scale_shape(reading, scale, scheme), scheme.grid(reading.matrix)
    reading.take("weight", reading.matrix.shape, _BYTES[scheme.kind])
    reading.take(scale, shape, *FLOATS, *EXPONENTS)
    scheme = reading.settle(scheme, zeros="weight_zero_point", groups="weight_g_idx")
    if reading.has("weight_zero_point"):
        reading.take("weight_zero_point", shape, _BYTES[scheme.kind])

    def decode(parts: Parts) -> Decoded:
        zeros = parts["weight_zero_point"].reshape(grid) if "weight_zero_point" in parts else None
        return Decoded(parts["weight"], read_scales(parts[scale]).reshape(grid), zeros)

    return reading.recipe(scheme, decode)


def read_e2m1(
    reading: Reading, scheme: Scheme, codes: str, factor: str | None, *, divides: bool = False
) -> Recipe:
    """NVFP4, whose e4m3 scales share a `factor`, or without one MXFP4, whose scales are e8m0."""
    refuse_transposed(reading)
    *stack, rows, inputs = reading.matrix.shape
    reading.take(codes, (*stack, rows, inputs // 2), "uint8")
    scale_dtypes = (_BYTES["float"], *FLOATS) if factor else EXPONENTS
    reading.take("weight_scale", scheme.grid(reading.matrix), *scale_dtypes)
    if factor:
        reading.take(factor, _as_stored(reading, factor, (*stack, 1, 1)), *FLOATS)

    def decode(parts: Parts) -> Decoded:
        scales = read_scales(parts["weight_scale"])
        if factor:
            shared = parts[factor].float().reshape(*stack, 1, 1)
            scales = scales / shared if divides else scales * shared
        return Decoded(parts[codes], scales)

    return reading.recipe(scheme, decode)


def scale_shape(reading: Reading, part: str, scheme: Scheme) -> tuple[int, ...]:
    return _as_stored(reading, part, scheme.grid(reading.matrix))


def _as_stored(reading: Reading, part: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Packers differ in which dimensions of length 1 they keep."""
    stored = reading.stored(part).shape
    is_alike = [n for n in stored if n != 1] == [n for n in shape if n != 1]
    return stored if is_alike and len(stored) != len(shape) else shape


def refuse_transposed(reading: Reading) -> None:
    if reading.matrix.transposed:
        raise ConfigurationError(
            f"{reading.matrix.name} is both transposed and quantized, which this format can't "
            "read. Use the plain checkpoint, and set quantization to pack it as it loads."
        )
