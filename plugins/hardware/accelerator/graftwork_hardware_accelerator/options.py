"""Which steps are captured as graphs. As in SGLang, the names say CUDA on every device."""

from collections.abc import Sequence
from dataclasses import dataclass

from graftwork.api import ConfigurationError, option


@dataclass(frozen=True)
class GraphOptions:
    """CUDA graphs, and their like on other devices."""

    disable_cuda_graph: bool = option(False, "Capture no step as a CUDA graph.")
    disable_decode_cuda_graph: bool = option(False, "Capture no steps that only decode.")
    disable_prefill_cuda_graph: bool = option(False, "Capture no steps that read prompts.")
    cuda_graph_max_bs: int | None = option(
        None,
        "The most requests in a captured decode step. Default: the platform's most running.",
        aliases=("cuda_graph_max_bs_decode",),
        minimum=1,
    )
    cuda_graph_bs: tuple[int, ...] = option(
        (), "The exact request counts to capture.", aliases=("cuda_graph_bs_decode",)
    )
    enable_piecewise_cuda_graph: bool = option(
        True, "Capture steps that read prompts, in pieces between their attention calls."
    )
    piecewise_cuda_graph_max_tokens: int | None = option(
        None,
        "The most tokens in such a step. Default: 2048.",
        aliases=("cuda_graph_max_bs_prefill",),
        minimum=1,
    )
    piecewise_cuda_graph_tokens: tuple[int, ...] = option(
        (), "The exact token counts to capture.", aliases=("cuda_graph_bs_prefill",)
    )

    def decode_sizes(self, default_limit: int, scarce: bool = False) -> list[int]:
        if self.disable_cuda_graph or self.disable_decode_cuda_graph:
            return []
        if self.cuda_graph_bs:
            return _listed("cuda_graph_bs", self.cuda_graph_bs, self.cuda_graph_max_bs)
        limit = self.cuda_graph_max_bs or default_limit
        return _ladder([1, 2, 4], 8, limit, rungs=1 if scarce else 16)

    def mixed_sizes(self, scarce: bool = False) -> list[int]:
        disabled = self.disable_cuda_graph or self.disable_prefill_cuda_graph
        if disabled or not self.enable_piecewise_cuda_graph:
            return []
        limit = self.piecewise_cuda_graph_max_tokens
        if self.piecewise_cuda_graph_tokens:
            return _listed("piecewise_cuda_graph_tokens", self.piecewise_cuda_graph_tokens, limit)
        return _ladder([16, 32], 64, limit or 2048, rungs=1 if scarce else 4)


def _ladder(first: list[int], step: int, limit: int, rungs: int) -> list[int]:
    """Sizes up to `limit`, at least `step` apart and with at most `rungs` to each doubling."""
    sizes, size = [size for size in first if size < limit], step
    while size < limit:
        sizes.append(size)
        if size >= 2 * rungs * step:
            step *= 2
        size += step
    return [*sizes, limit]


def _listed(name: str, sizes: Sequence[int], limit: int | None) -> list[int]:
    if min(sizes) < 1:
        raise ConfigurationError(f"{name} holds {min(sizes)}. Each size must be at least 1.")
    if limit and max(sizes) > limit:
        raise ConfigurationError(
            f"{name} holds {max(sizes)}, but its maximum is set to {limit}. Give only one of them."
        )
    return sorted(set(sizes))
