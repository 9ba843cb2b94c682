"""The provider."""

from collections.abc import Sequence
from functools import partial

from graftwork.api import Detokenizer, TextDelta, TextRequest, TextStream
from graftwork_text_incremental.decoder import WindowDecoder
from graftwork_text_incremental.stops import StopWatcher


class IncrementalDetokenizer(Detokenizer):
    def open(self, request: TextRequest) -> TextStream:
        decode = partial(
            self.context.tokenizer.decode,
            skip_special_tokens=request.skip_special_tokens,
            spaces_between_special_tokens=request.spaces_between_special_tokens,
        )
        decoder = WindowDecoder(decode, request.prompt_ids)
        if not request.stop and not request.stop_regex:
            return _PlainStream(decoder)
        stops = StopWatcher(request.stop, request.stop_regex, keep=request.keep_stop)
        return _WatchedStream(decoder, stops)


class _PlainStream(TextStream):
    def __init__(self, decoder: WindowDecoder) -> None:
        self._decoder = decoder

    def push(self, token_ids: Sequence[int], *, final: bool = False) -> TextDelta:
        return TextDelta(self._decoder.push(token_ids, final=final), len(token_ids))


class _WatchedStream(TextStream):
    """Goes token by token, to know which one completes a stop."""

    def __init__(self, decoder: WindowDecoder, stops: StopWatcher) -> None:
        self._decoder = decoder
        self._stops = stops

    def push(self, token_ids: Sequence[int], *, final: bool = False) -> TextDelta:
        pieces, matched = [], None
        for count, token_id in enumerate(token_ids, 1):
            text, matched = self._advance([token_id], final=False)
            pieces.append(text)
            if matched is not None:
                return TextDelta("".join(pieces), count, matched)
        if final:
            text, matched = self._advance([], final=True)
            pieces.append(text)
        return TextDelta("".join(pieces), len(token_ids), matched)

    def _advance(self, token_ids: Sequence[int], *, final: bool) -> tuple[str, str | None]:
        return self._stops.push(self._decoder.push(token_ids, final=final), final=final)
