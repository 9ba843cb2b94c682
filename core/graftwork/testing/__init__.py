"""The suites that every provider must pass. They need pytest.

```python
class TestTiled(AttentionContract):
    provider = "tiled"
```
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from graftwork.testing.adapters import LoraContract
    from graftwork.testing.attention import AttentionContract
    from graftwork.testing.balancing import BalancerContract
    from graftwork.testing.base import Contract
    from graftwork.testing.cache import CacheContract
    from graftwork.testing.commands import CommandContract
    from graftwork.testing.drafting import DraftPolicyContract
    from graftwork.testing.exchanging import ExchangeContract
    from graftwork.testing.grammar import GrammarContract
    from graftwork.testing.hardware import PlatformContract
    from graftwork.testing.kernels import KernelContract
    from graftwork.testing.kv_writes import KVWriteContract
    from graftwork.testing.launching import LauncherContract, NodeLauncherContract
    from graftwork.testing.loading import LoaderContract
    from graftwork.testing.media import MediaContract
    from graftwork.testing.middleware import MiddlewareContract
    from graftwork.testing.models import ModelContract
    from graftwork.testing.observers import ObserverContract
    from graftwork.testing.packed_kernels import PackedKernelContract
    from graftwork.testing.parsers import ReasoningParserContract, ToolParserContract
    from graftwork.testing.pooling import PoolerContract
    from graftwork.testing.processors import LogitProcessorContract
    from graftwork.testing.profiling import ProfilerContract
    from graftwork.testing.quantization import QuantizationContract
    from graftwork.testing.sampling import SamplerContract
    from graftwork.testing.scheduling import PolicyContract, SampleRequest
    from graftwork.testing.speculation import ProposerContract
    from graftwork.testing.text import DetokenizerContract, TokenizerContract
    from graftwork.testing.tiers import StorageContract, TierContract
    from graftwork.testing.trainers import TrainerGroupContract
    from graftwork.testing.transfer import TransferContract

__all__ = [
    "AttentionContract",
    "BalancerContract",
    "CacheContract",
    "CommandContract",
    "Contract",
    "DetokenizerContract",
    "DraftPolicyContract",
    "ExchangeContract",
    "GrammarContract",
    "KVWriteContract",
    "KernelContract",
    "LauncherContract",
    "LoaderContract",
    "LogitProcessorContract",
    "LoraContract",
    "MediaContract",
    "MiddlewareContract",
    "ModelContract",
    "NodeLauncherContract",
    "ObserverContract",
    "PackedKernelContract",
    "PlatformContract",
    "PolicyContract",
    "PoolerContract",
    "ProfilerContract",
    "ProposerContract",
    "QuantizationContract",
    "ReasoningParserContract",
    "SampleRequest",
    "SamplerContract",
    "StorageContract",
    "TierContract",
    "TokenizerContract",
    "ToolParserContract",
    "TrainerGroupContract",
    "TransferContract",
]

_MODULES = {
    "LoraContract": "adapters",
    "AttentionContract": "attention",
    "BalancerContract": "balancing",
    "CacheContract": "cache",
    "CommandContract": "commands",
    "Contract": "base",
    "DetokenizerContract": "text",
    "DraftPolicyContract": "drafting",
    "ExchangeContract": "exchanging",
    "GrammarContract": "grammar",
    "KVWriteContract": "kv_writes",
    "KernelContract": "kernels",
    "LauncherContract": "launching",
    "NodeLauncherContract": "launching",
    "LoaderContract": "loading",
    "LogitProcessorContract": "processors",
    "MediaContract": "media",
    "MiddlewareContract": "middleware",
    "ModelContract": "models",
    "ObserverContract": "observers",
    "PackedKernelContract": "packed_kernels",
    "PlatformContract": "hardware",
    "PolicyContract": "scheduling",
    "PoolerContract": "pooling",
    "ProfilerContract": "profiling",
    "QuantizationContract": "quantization",
    "ProposerContract": "speculation",
    "ReasoningParserContract": "parsers",
    "SampleRequest": "scheduling",
    "SamplerContract": "sampling",
    "StorageContract": "tiers",
    "TierContract": "tiers",
    "TokenizerContract": "text",
    "ToolParserContract": "parsers",
    "TrainerGroupContract": "trainers",
    "TransferContract": "transfer",
}

# Without this, a failed assertion inside a suite would not show its values.
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _MODULES.values()))

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # On demand, so that the suites without tensors load no torch.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
