"""Models that take images, and the processors that prepare images for them."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl
from graftwork_models_vision.options import ImageOptions

_CAPABILITIES = {
    Capability.ADAPTERS,
    Capability.DETERMINISTIC,  # A tower reads one image at a time, whatever the batch.
    Capability.QUANTIZATION,
    Capability.SHARDING,
    Capability.STAGES,
}


def _is_idefics3(architecture: str) -> bool:
    return architecture in ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")


def _is_qwen(architecture: str) -> bool:
    return architecture == "Qwen2_5_VLForConditionalGeneration"


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    yield Provider(
        "idefics3",
        "graftwork_models_vision.idefics3:Idefics3",
        summary="SmolVLM and Idefics3, with images",
        capabilities=_CAPABILITIES,
        handles=_is_idefics3,
    )
    yield Provider(
        "qwen2_5_vl",
        "graftwork_models_vision.qwen:Qwen25VL",
        summary="Qwen2.5-VL, with images",
        capabilities=_CAPABILITIES,
        handles=_is_qwen,
    )


@hookimpl
def graftwork_media_processors() -> Iterator[Provider]:
    yield Provider(
        "idefics3",
        "graftwork_models_vision.processors:TileProcessor",
        summary="Square tiles and an overview, for SmolVLM and Idefics3",
        options=ImageOptions,
        handles=_is_idefics3,
    )
    yield Provider(
        "qwen2_5_vl",
        "graftwork_models_vision.processors:PatchProcessor",
        summary="Whole patches at about the image's own size, for Qwen2.5-VL",
        options=ImageOptions,
        handles=_is_qwen,
    )
