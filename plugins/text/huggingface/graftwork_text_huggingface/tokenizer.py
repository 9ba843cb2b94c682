"""The provider."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from graftwork.api import Chat, Encoded, RequestError, Tokenizer, TokenizerContext
from graftwork_text_huggingface.codecs import REPLACEMENT, Codec, PythonCodec, RustCodec
from graftwork_text_huggingface.template import ChatTemplate

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_LEVEL_ALPHABET = {letter: byte for byte, letter in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_BYTE_LEVEL_LETTERS = frozenset(_BYTE_LEVEL_ALPHABET)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, context: TokenizerContext) -> None:
        super().__init__(context)
        options = context.options
        tokenizer = self.load()
        is_fast = isinstance(tokenizer, TokenizersBackend)
        self._tokenizer = tokenizer
        self._codec: Codec = RustCodec(tokenizer) if is_fast else PythonCodec(tokenizer)
        self.eos_token_ids = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
        self.special_ids = self._codec.special_ids

        (self._word,) = self._codec.encode(["a"], False)
        self._word_length = len(self._codec.decode(self._word, False))
        self._bos = tokenizer.bos_token_id
        self._adds_bos = self._codec.encode(["a"], True)[0][:1] == [self._bos]
        self._template = ChatTemplate(tokenizer, options.chat_template, adds_bos=self._adds_bos)
        self.chat_template = self._template.source

    def save(self, directory: Path) -> None:
        self._tokenizer.chat_template = self._template.for_saving
        self._tokenizer.save_pretrained(directory)

    def load(self) -> Any:
        """The transformers tokenizer. A subclass may make it from other files."""
        # Only now, as AutoTokenizer imports torch.
        from graftwork_text_huggingface.pretrained import load_pretrained

        slow = self.context.options.tokenizer_mode == "slow"
        return load_pretrained(self.context.source, slow=slow)

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            _require_unicode(text)
        batch = self._codec.encode(texts, add_special_tokens)
        if add_special_tokens and self._adds_bos:
            # A chat that the caller rendered brings its own BOS.
            return [ids[1:] if ids[1:2] == [self._bos] else ids for ids in batch]
        return batch

    def encode_inputs(
        self, inputs: Sequence[str | tuple[str, str]], *, max_length: int | None = None
    ) -> list[Encoded]:
        if not isinstance(self._codec, RustCodec):
            return super().encode_inputs(inputs, max_length=max_length)
        for item in inputs:
            _require_unicode(item if isinstance(item, str) else "".join(item))
        has_types = "token_type_ids" in self._tokenizer.model_input_names
        encodings = self._codec.encodings(inputs, max_length)
        return [
            Encoded(token_ids=each.ids, token_types=each.type_ids if has_types else ())
            for each in encodings
        ]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self.encode([self._template.render(chat)], add_special_tokens=False)[0]

    def decode(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> str:
        # No backend of transformers 5 puts spaces between special tokens.
        return self._codec.decode(token_ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        # After a word, since the first token of a text may lose its space.
        text = self._codec.decode([*self._word, token_id], False)[self._word_length :]
        if REPLACEMENT not in text:
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token_id)
        if isinstance(piece, bytes):
            return piece
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_LEVEL_ALPHABET for letter in piece):
            return bytes(_BYTE_LEVEL_ALPHABET[letter] for letter in piece)
        return text.encode()

    def vocabulary(self, size: int) -> list[bytes]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or type(backend.decoder).__name__ != "ByteLevel":
            return super().vocabulary(size)
        # Several times faster than decoding each token.
        table, tokens = str.maketrans(_BYTE_LEVEL_ALPHABET), [b""] * size
        added = backend.get_added_tokens_decoder()
        for token_id in range(size):
            piece = backend.id_to_token(token_id) or ""
            if token_id in added or not _BYTE_LEVEL_LETTERS.issuperset(piece):
                tokens[token_id] = self.token_bytes(token_id)
            else:
                tokens[token_id] = piece.translate(table).encode("latin-1")
        return tokens


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}, which is half of "
            "a character. Send valid Unicode."
        ) from None
