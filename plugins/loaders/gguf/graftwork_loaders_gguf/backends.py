"""Rebuilds a tokenizer from a file's tokens and their merges or scores."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.vocabulary import TokenType

_SPACE = "\u2581"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _pattern(word: str, digits: int, after_marks: str = r"\r\n") -> str:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*"
    return rf"{word}|\p{{N}}{{1,{digits}}}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+"


class Splitting(NamedTuple):
    """What a file's `tokenizer.ggml.pre` stands for."""

    patterns: Sequence[str]
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False


_LLAMA3 = Splitting([_pattern(_WORD, 3)], whole_words=True, adds_bos=True)
_QWEN2 = Splitting([_pattern(_WORD, 1)], composes=True)
SPLITTINGS = {
    "gpt-2": Splitting([_GPT2]),
    **dict.fromkeys(("refact", "smollm", "starcoder"), Splitting([r"\p{N}", _GPT2])),
    **dict.fromkeys(("llama-bpe", "llama-v3", "llama3"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("deepseek-r1-qwen", "qwen2"), _QWEN2),
    "tekken": Splitting([_pattern(_CASED_WORD, 1, r"\r\n/")], whole_words=True, adds_bos=True),
    "gpt-4o": Splitting([_pattern(f"{_CASED_WORD}{_CONTRACTION}?", 3, r"\r\n/")]),
}


def byte_level(keys: Metadata, ids: dict[str, int], splitting: Splitting) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in keys.get("merges", list[str], [])]
    try:
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    except Exception as error:  # The library has no class of its own.
        raise keys.refusal("merges", f"doesn't fit the tokens: {error}") from None
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(
    keys: Metadata, ids: dict[str, int], tokens: Sequence[tuple[str, int]]
) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored token, which is BPE."""
    scores = keys.get("scores", list[float], [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise keys.refusal("scores", "is not as long as the list of tokens")
    joinable = (TokenType.NORMAL, TokenType.USER_DEFINED)
    words = [text for text, index in ids.items() if tokens[index][1] in joinable]
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: -scores[ids[word]])
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    unknown = next((text for text, kind in tokens if kind == TokenType.UNKNOWN), None)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", bool, True):
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(before)
    backend.decoder = decoders.Sequence(after)
    return backend
