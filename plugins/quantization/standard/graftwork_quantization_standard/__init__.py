"""Reads quantized checkpoints, and packs plain weights as they load."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_quantizations() -> Iterator[Provider]:
    yield Provider(
        "fp8",
        f"{__name__}.eight_bits:Fp8",
        summary="8-bit floats",
        aliases=("w8a8_fp8",),
        handles=lambda method: False,
    )
    yield Provider(
        "w8a8_int8",
        f"{__name__}.eight_bits:Int8",
        summary="8-bit integers",
        handles=lambda method: False,
    )
    yield Provider(
        "int4",
        f"{__name__}.int4:Int4",
        summary="Plain weights rounded to 4-bit integers, in groups of 128",
        handles=lambda method: False,
    )
