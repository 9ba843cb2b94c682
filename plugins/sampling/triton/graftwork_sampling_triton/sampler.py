"""Draws a block of the vocabulary by its weight, then a token within that block.

Filters need no sort. What they keep is always the tokens above some logit, so a draw is checked by
counting what lies above it. If it fails, the next draw is from just those tokens, which leaves the
distribution among the kept ones exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Sampler, SamplerContext, SamplingBatch
from graftwork_kernels_triton.device import await_inputs, ceil_div, describe, power_of_two


class TritonSampler(Sampler):
    def __init__(self, context: SamplerContext) -> None:
        super().__init__(context)
        self._gpu = describe(context.platform.device)
        self._block = min(power_of_two(context.vocab_size), 4096)
        self._blocks = ceil_div(context.vocab_size, self._block)

    def sample(self, batch: SamplingBatch) -> Tensor:
        logits, tables, launch = batch.logits, batch.tables, self._gpu.launch
        count, vocab = logits.shape
        tops, weights = (logits.new_empty(count, self._blocks) for _ in range(2))
        ids = torch.empty(count, dtype=torch.int32, device=logits.device)
        _summarize_kernel[(count * self._blocks,)](
            logits, batch.rows, tables.temperature, tops, weights, vocab, self._block, **launch
        )
        _draw_kernel[(count,)](
            logits, tops, weights, batch.rows, batch.positions, tables.temperature,
            tables.top_k, tables.top_p, tables.min_p, tables.seed, ids,
            vocab, self._block, power_of_two(self._blocks), num_warps=8, **launch,
        )  # fmt: skip
        return ids

    def mask(self, logits: Tensor, indices: Tensor, masks: Tensor) -> None:
        _mask_kernel[(len(indices) * self._blocks,)](
            logits, indices, masks, logits.shape[1], self._block, **self._gpu.launch
        )


@triton.jit
def _mask_kernel(
    logits: tl.tensor,
    indices: tl.tensor,
    masks: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Only writes the logits, and only those that are forbidden."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    request = tl.program_id(0) // BLOCKS
    ids = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    words = tl.load(masks + request * WORDS + (ids >> 5), ids < VOCAB, -1)
    forbidden = ((words >> (ids & 31)) & 1) == 0
    tl.store(logits + tl.load(indices + request) * VOCAB + ids, -float("inf"), forbidden)


@triton.jit
def _load_block(
    row: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < VOCAB, -float("inf"))
    return tl.where(logits == logits, logits, -float("inf"))


@triton.jit
def _weigh(logits: tl.tensor, top: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    # Subtracting first keeps a tiny temperature from overflowing.
    return tl.where(logits > -float("inf"), tl.exp((logits - top) * coldness), 0.0)


@triton.jit
def _race(
    log_weights: tl.tensor, seed: tl.tensor, position: tl.tensor, turn: tl.tensor
) -> tl.tensor:
    """An index, drawn by weight: the first to finish of exponential waits at those rates."""
    lanes = tl.arange(0, log_weights.shape[0])
    zeros = lanes * 0
    bits, _, _, _ = tl.philox(seed, lanes, zeros + position, zeros + turn, zeros)
    # Winners have the smallest values, where float32 keeps all 32 bits.
    uniform = (bits.to(tl.float32) + 0.5) * (0.9999999 / 4294967296.0)
    waits = tl.where(uniform < 1e-3, uniform + 0.5 * uniform * uniform, -tl.log(1 - uniform))
    return tl.argmax(log_weights - tl.log(waits), 0)


@triton.jit
def _summarize_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    tops: tl.tensor,
    weights: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each block's top logit, and its weight relative to that."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    index = tl.program_id(0)
    request = index // BLOCKS
    await_inputs(CHAINED)
    values = _load_block(logits + request.to(tl.int64) * VOCAB, index % BLOCKS, VOCAB, BLOCK)
    temperature = tl.load(temperatures + tl.load(rows + request))
    top = tl.max(values)
    tl.store(tops + index, top)
    if temperature > 0:
        tl.store(weights + index, tl.sum(_weigh(values, top, 1 / temperature)))


@triton.jit(do_not_specialize_on_alignment=["rows", "positions"])
def _draw_kernel(
    logits: tl.tensor,
    tops: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    ids: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    request, blocks = tl.program_id(0), tl.arange(0, LANES)
    await_inputs(CHAINED)
    own = logits + request.to(tl.int64) * VOCAB
    row = tl.load(rows + request)
    temperature = tl.load(temperatures + row)
    block_tops = tl.load(tops + request * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    top, best = tl.max(block_tops, 0, return_indices=True)
    if (temperature == 0) | (tl.abs(top) == float("inf")):
        token = best * BLOCK + tl.argmax(_load_block(own, best, VOCAB, BLOCK), 0)
    else:
        coldness = 1 / temperature
        seed, position = tl.load(seeds + row), tl.load(positions + request)
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        shares = tl.load(weights + request * BLOCKS + blocks, blocks < BLOCKS, 0.0)
        shares *= _weigh(block_tops, top, coldness)
        nucleus = tl.where(top_p < 1, top_p * tl.sum(shares), float("inf"))
        filtered = (top_k < VOCAB) | (top_p < 1) | (min_p > 0)
        floor = tl.full((), -float("inf"), tl.float32)
        token, turn = best, best * 0
        while turn >= 0:
            block = _race(tl.log(shares), seed, position, turn)
            values = _load_block(own, block, VOCAB, BLOCK)
            scores = tl.where(values > floor, (values - top) * coldness, -float("inf"))
            token = block * BLOCK + _race(scores, seed, position, turn + 1)
            floor = tl.load(own + token)
            kept = ~filtered | (floor == top)
            if not kept:
                likelier = best * 0
                shares = tl.zeros((LANES,), tl.float32)
                pending = tl.where(block_tops > floor, blocks, LANES)
                block = tl.min(pending)
                while block < LANES:
                    values = _load_block(own, block, VOCAB, BLOCK)
                    above = values > floor
                    share = tl.sum(tl.where(above, _weigh(values, top, coldness), 0.0))
                    shares = tl.where(blocks == block, share, shares)
                    likelier += tl.sum(above.to(tl.int32))
                    block = tl.min(tl.where(pending > block, pending, LANES))
                kept = (likelier < top_k) & (tl.sum(shares) < nucleus)
                kept &= _weigh(floor, top, coldness) >= min_p
            turn = tl.where(kept, -1, turn + 2)
    tl.store(ids + request, token)
