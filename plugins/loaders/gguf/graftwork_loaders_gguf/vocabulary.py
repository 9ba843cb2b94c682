"""What the loader and the tokenizer both read of a file's tokens."""

from enum import IntEnum

from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.reader import File
from graftwork_loaders_standard.config import TokenId

# The converter keeps one id of a model's EOS list, so the others are known by their text.
_ENDS = frozenset(
    {
        "<end_of_turn>",
        "<eos>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
    }
)


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_tokens(keys: Metadata) -> list[tuple[str, int]]:
    """Each id's text and `TokenType`."""
    texts = keys.get("tokens", list[str], [])
    types = keys.get("token_type", list[int], [TokenType.NORMAL] * len(texts))
    if len(types) != len(texts):
        raise keys.refusal("token_type", "is not as long as the list of tokens")
    return list(zip(texts, types, strict=True))


def end_ids(file: File) -> list[int]:
    """The tokens that end a text or a turn."""
    keys = Metadata(file, "tokenizer.ggml")
    stated = [keys.get(f"{role}_token_id", TokenId) for role in ("eos", "eot", "eom")]
    tokens = enumerate(read_tokens(keys))
    known = [i for i, (text, kind) in tokens if text in _ENDS and kind != TokenType.NORMAL]
    return [i for i in dict.fromkeys([*stated, *known]) if i is not None]
