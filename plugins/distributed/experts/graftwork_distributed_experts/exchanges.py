"""Two exchanges. Twins bring the same tokens, so each of them speaks for a part."""

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ExchangeContext, RoutedTokens, TokenExchange


class Replicated(TokenExchange):
    def run(self, tokens: RoutedTokens) -> Tensor:
        ranks, twins = self.context.ranks, self.context.twins
        num_twins = twins.size if twins else 1
        if num_twins == ranks.size:  # All have all the tokens already.
            ranks.all_reduce(result := tokens.compute(tokens.x, tokens.ids, tokens.weights))
            return result
        rows, _ = _own_part(self.context, tokens)
        ranks.all_reduce(result := _compute(tokens, torch.cat(list(ranks.all_gather(rows)))))
        return result[ranks.rank // num_twins * num_twins * len(rows) :][: len(tokens.x)]


class AllToAll(TokenExchange):
    whole_experts = True

    def __init__(self, context: ExchangeContext) -> None:
        super().__init__(context)
        self._mode = context.options.deepep_mode
        self.recordable = self._mode != "normal"

    def run(self, tokens: RoutedTokens) -> Tensor:
        rows, ids = _own_part(self.context, tokens)
        if tokens.may_wait and self._mode != "low_latency":
            result = self._with_holders(tokens, rows, ids)
        else:
            result = self._with_all(tokens, rows)
        if twins := self.context.twins:
            result = torch.cat(list(twins.all_gather(result)))
        return result[: len(tokens.x)]

    def _with_holders(self, tokens: RoutedTokens, rows: Tensor, ids: Tensor) -> Tensor:
        """The host must learn how many rows go each way."""
        ranks = self.context.ranks
        wanted = torch.stack([((ids >= h.start) & (ids < h.stop)).any(1) for h in tokens.held])
        counts, ones = wanted.sum(1), [1] * ranks.size
        sent, received = torch.stack([counts, ranks.all_to_all(counts, ones, ones)]).tolist()
        chosen = wanted.nonzero()[:, 1]
        parts = _compute(tokens, ranks.all_to_all(rows.index_select(0, chosen), sent, received))
        total = parts.new_zeros(len(rows), parts.shape[1], dtype=torch.float32)
        total.index_add_(0, chosen, ranks.all_to_all(parts, received, sent).float())
        return total.to(parts.dtype)

    def _with_all(self, tokens: RoutedTokens, rows: Tensor) -> Tensor:
        """No size depends on the routing, so this can be recorded."""
        ranks = self.context.ranks
        each = [len(rows)] * ranks.size
        parts = _compute(tokens, torch.cat(list(ranks.all_gather(rows))))
        return ranks.all_to_all(parts, each, each).view(ranks.size, len(rows), -1).sum(0)


def _own_part(context: ExchangeContext, tokens: RoutedTokens) -> tuple[Tensor, Tensor]:
    """As one row of bytes for each token, so that one collective moves it all; and the ids."""
    index, count = (context.twins.rank, context.twins.size) if context.twins else (0, 1)
    size = -(-len(tokens.x) // count)

    def part(tensor: Tensor, padding: int) -> Tensor:
        own = tensor[index * size : (index + 1) * size]
        if lacking := size - len(own):
            own = functional.pad(own, (0, 0, 0, lacking), value=padding)
        return own.contiguous()

    x, ids, weights = part(tokens.x, 0), part(tokens.ids, -1), part(tokens.weights, 0)
    return torch.cat([tensor.view(torch.uint8) for tensor in (x, ids, weights)], dim=1), ids


def _compute(tokens: RoutedTokens, rows: Tensor) -> Tensor:
    if not len(rows):
        return tokens.x[:0]
    likes = tokens.x, tokens.ids, tokens.weights
    fields = rows.split_with_sizes([like[0].nbytes for like in likes], dim=1)
    x, ids, weights = (
        field.clone(memory_format=torch.contiguous_format).view(like.dtype)
        for field, like in zip(fields, likes, strict=True)
    )
    return tokens.compute(x, ids, weights)
