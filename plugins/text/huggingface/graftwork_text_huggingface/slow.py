"""A checkpoint's tokenizer.model, run by SentencePiece itself.

transformers' backend is only a base: alone it adds no BOS, loses the space that starts the first
word, spells byte pieces out and strips what it decodes.
"""

import re
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

_SPACE = "\u2581"
_BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")


class SentencePieceTokenizer(SentencePieceBackend):
    def __init__(
        self,
        vocab_file: str,
        legacy: bool = False,
        add_prefix_space: bool | None = None,
        add_bos_token: bool = False,
        add_eos_token: bool = False,
        **settings: Any,
    ) -> None:
        model = SentencePieceProcessor(model_file=vocab_file)
        marks_first_word = model.encode("a", out_type=str)[0].startswith(_SPACE)
        self._prefix = " " if marks_first_word and add_prefix_space is not False else ""
        self._adds_bos, self._adds_eos = add_bos_token, add_eos_token
        roles = {"unk": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id()}
        for role, token_id in roles.items():
            if token_id >= 0:
                settings.setdefault(f"{role}_token", model.id_to_piece(token_id))
        # With `legacy`, SentencePiece puts the prefix after every special token too.
        legacy = bool(legacy and self._prefix)
        super().__init__(vocab_file=vocab_file, legacy=legacy, **settings)  # type: ignore[no-untyped-call]

    def prepare_for_tokenization(
        self, text: str, is_split_into_words: bool = False, **kwargs: Any
    ) -> tuple[str, dict[str, Any]]:
        if text and not self.legacy and not text.startswith(tuple(self._added_tokens_encoder)):
            text = self._prefix + text
        return text, kwargs

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        bos = [self.bos_token_id] if self._adds_bos else []
        eos = [self.eos_token_id] if self._adds_eos else []
        return [*bos, *token_ids_0, *eos]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        text = b"".join(map(_piece_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(self._prefix)


def _piece_bytes(piece: str) -> bytes:
    spelling = piece.replace(_SPACE, " ").encode()
    byte = _BYTE_PIECE.fullmatch(spelling)
    return bytes([int(byte[1], 16)]) if byte else spelling
