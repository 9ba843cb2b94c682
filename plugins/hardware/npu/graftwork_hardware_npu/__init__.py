"""Runs Graftwork on a Huawei Ascend NPU."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import (
    AttentionBackend,
    AttentionContext,
    Capability,
    PlatformProvider,
    Provider,
    hookimpl,
)
from graftwork_hardware_accelerator import NOT_YET_RUN, detection
from graftwork_hardware_accelerator.options import GraphOptions


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "npu",
        "graftwork_hardware_npu.platform:NpuPlatform",
        summary=f"A Huawei Ascend NPU, with ACL graphs; {NOT_YET_RUN}",
        options=GraphOptions,
        check=_why_unusable,
        capabilities={Capability.OVERLAP, Capability.MIXED_BATCHES},
        prefers={
            "attention": ["ascend", "torch_native"],
            "kernels": ["torch"],
            "sampler": ["torch"],
        },
    )


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    yield Provider(
        "ascend",
        _build_attention,
        summary=f"torch_npu's paged and fused attention; {NOT_YET_RUN}",
        check=_why_unusable,
    )


def _build_attention(context: AttentionContext) -> AttentionBackend:
    from graftwork_hardware_npu.attention import FusedPrefill, PagedDecode

    return PagedDecode(context) if context.phase == "decode" else FusedPrefill(context)


def _why_unusable() -> str | None:
    if detection.hides_all("ASCEND_RT_VISIBLE_DEVICES"):
        return "ASCEND_RT_VISIBLE_DEVICES hides every NPU"
    files = detection.device_files("davinci[0-9]*")
    if reason := detection.why_unreachable(files, "Ascend NPU (/dev/davinci0)"):
        return reason
    return None if find_spec("torch_npu") else "the torch-npu package is not installed"
