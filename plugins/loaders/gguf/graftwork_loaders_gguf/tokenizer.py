"""The tokenizer provider."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from graftwork.api import ConfigurationError
from graftwork_loaders_gguf.backends import SPLITTINGS, byte_level, sentencepiece
from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.reader import File
from graftwork_loaders_gguf.splits import read_first
from graftwork_loaders_gguf.vocabulary import TokenType, end_ids, read_tokens
from graftwork_text_huggingface.tokenizer import HuggingFaceTokenizer

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPECIAL = (TokenType.UNKNOWN, TokenType.CONTROL)


class GGUFTokenizer(HuggingFaceTokenizer):
    def load(self) -> Any:
        if self.context.options.tokenizer_mode == "slow":
            raise ConfigurationError(
                "tokenizer_mode=slow needs a SentencePiece tokenizer.model, which a GGUF file "
                "lacks. Use tokenizer_mode=auto, or set tokenizer_path."
            )
        file = read_first(self.context.source)
        keys = Metadata(file, "tokenizer.ggml")
        tokens = read_tokens(keys)
        backend, adds_bos = _backend(file, keys, tokens)
        backend.add_tokens(_added_tokens(file, tokens))
        stated = {role: keys.get(f"{key}_token_id", int, -1) for role, key in _ROLES.items()}
        roles = {role: tokens[i][0] for role, i in stated.items() if 0 <= i < len(tokens)}
        tokenizer: Any = TokenizersBackend(  # type: ignore[no-untyped-call]
            tokenizer_object=backend,
            add_bos_token=keys.get("add_bos_token", bool, adds_bos) and "bos_token" in roles,
            add_eos_token=keys.get("add_eos_token", bool, False) and "eos_token" in roles,
            **roles,
        )
        tokenizer.chat_template = _templates(file)
        return tokenizer


def _backend(
    file: File, keys: Metadata, tokens: Sequence[tuple[str, int]]
) -> tuple[Tokenizer, bool]:
    """It, and whether its kind starts a text with BOS unless the file says otherwise."""
    model, pre = keys.get("model", str), keys.get("pre", str)
    ids = {text: i for i, (text, kind) in enumerate(tokens) if kind != TokenType.UNUSED}
    if ids and model == "llama":
        return sentencepiece(keys, ids, tokens), True
    if ids and model == "gpt2" and pre in SPLITTINGS:
        return byte_level(keys, ids, SPLITTINGS[pre]), SPLITTINGS[pre].adds_bos
    found = f"the unknown pre-tokenizer {pre!r}" if model == "gpt2" else f"a {model!r} tokenizer"
    raise ConfigurationError(
        f"{file.path} has {found if ids else 'no tokens'}, so its text can't be split correctly. "
        "Set tokenizer_path to the directory or Hub id of the model that it was made from."
    )


def _added_tokens(file: File, tokens: Sequence[tuple[str, int]]) -> list[AddedToken]:
    ends = set(end_ids(file))
    # The file doesn't say that Phi-3's markers take in the spaces after them. llama.cpp too goes
    # by the name.
    is_phi3 = bool(re.search("phi[- ]?3", Metadata(file, "general").get("name", str, ""), re.I))
    return [
        AddedToken(
            text,
            special=kind in _SPECIAL or index in ends,
            normalized=False,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index, (text, kind) in enumerate(tokens)
        if kind in _SPECIAL or kind == TokenType.USER_DEFINED
    ]


def _templates(file: File) -> dict[str, str | None]:
    named = Metadata(file, "tokenizer.chat_template")
    default = Metadata(file, "tokenizer").get("chat_template", str)
    return {"default": default} | {name: named.get(name, str) for name in named.unread()}
