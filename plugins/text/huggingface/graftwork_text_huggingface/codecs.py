"""Text to ids and back, for each kind of transformers backend."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any, Protocol

REPLACEMENT = "\ufffd"


class Codec(Protocol):
    special_ids: frozenset[int]

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]: ...

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...


class RustCodec:
    """Bypasses the wrapper, which is slower and reconfigures the shared backend as it is called."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._by_max_length: dict[int | None, Any] = {None: self._backend}
        self.special_ids = _special_ids(tokenizer)
        found = {byte: self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._byte_ids = {byte: token for byte, token in found.items() if token is not None}
        self._bytes = {token: byte for byte, token in self._byte_ids.items()}
        self._has_byte_pieces = all(byte in self._byte_ids for byte in REPLACEMENT.encode())

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        batch = self._backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in batch]

    def encodings(self, inputs: Sequence[str | tuple[str, str]], max_length: int | None) -> Any:
        if max_length not in self._by_max_length:
            cutting = deepcopy(self._backend)
            cutting.enable_truncation(max_length)
            self._by_max_length[max_length] = cutting
        return self._by_max_length[max_length].encode_batch_fast(list(inputs))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        try:
            text: str = self._backend.decode(token_ids, skip_special_tokens)
        except OverflowError:
            return self.decode([i for i in token_ids if 0 <= i < 2**32], skip_special_tokens)
        if self._has_byte_pieces and REPLACEMENT in text:
            text = self._backend.decode(self._mend(token_ids, skip_special_tokens), False)
        return text

    def _mend(self, token_ids: Sequence[int], skip_special_tokens: bool) -> list[int]:
        """Spell out U+FFFD for bad bytes: one would make the backend blank their whole run."""
        shown = (
            token_id
            for token_id in token_ids
            if not (skip_special_tokens and token_id in self.special_ids)
            and self._backend.id_to_token(token_id) is not None
        )
        mended: list[int] = []
        for are_bytes, run in groupby(shown, self._bytes.__contains__):
            if are_bytes:
                text = bytes(self._bytes[token_id] for token_id in run).decode(errors="replace")
                mended += (self._byte_ids[byte] for byte in text.encode())
            else:
                mended += run
        return mended


class PythonCodec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known = frozenset(tokenizer.get_vocab().values())
        self.special_ids = _special_ids(tokenizer).union(tokenizer.all_special_ids)
        self._ordinary = self._known - self.special_ids

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        encode = self._tokenizer.encode
        return [encode(t, add_special_tokens=add_special_tokens, verbose=False) for t in texts]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        shown = self._ordinary if skip_special_tokens else self._known
        text: str = self._tokenizer.decode(
            [token_id for token_id in token_ids if token_id in shown],
            clean_up_tokenization_spaces=False,
        )
        return text


def _special_ids(tokenizer: Any) -> frozenset[int]:
    return frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
