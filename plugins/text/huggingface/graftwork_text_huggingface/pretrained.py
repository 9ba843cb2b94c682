"""Finds and loads the transformers tokenizer."""

import json
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer, decoders
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils.hub import cached_file

from graftwork.api import ConfigurationError, Source
from graftwork_text_huggingface.files import find_unreadable, without_byte_order_marks

_OTHER_WAYS = "Set tokenizer_path to where it is, or use skip_tokenizer_init and send ids."


class _Splitting(msgspec.Struct):
    pre_tokenizer: dict[str, Any] | None = None


def load_pretrained(source: Source, *, slow: bool) -> Any:
    local = Path(source.path).expanduser()
    hub = {
        "revision": source.revision,
        "cache_dir": source.download_dir and str(Path(source.download_dir).expanduser()),
    }
    place = without_byte_order_marks(local) if local.exists() else nullcontext(source.path)
    try:
        with place as path:
            tokenizer = _load_sentencepiece(str(path), hub) if slow else None
            if tokenizer is None:
                tokenizer = AutoTokenizer.from_pretrained(
                    str(path), trust_remote_code=source.trust_remote_code, **hub
                )
            _restore_splitting(tokenizer, str(path), hub)
            _adopt_image_template(tokenizer, str(path), hub)
    except Exception as error:
        if problem := find_unreadable(local):
            raise ConfigurationError(problem) from error
        missing = "" if local.exists() else " There is no directory of that name."
        raise ConfigurationError(
            f"No tokenizer can be loaded from {source.path}.{missing} {_OTHER_WAYS}\n"
            f"{type(error).__name__}: {error}"
        ) from error
    # Given a config and no vocabulary, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ConfigurationError(f"{source.path} has no tokenizer files. {_OTHER_WAYS}")
    if slow and isinstance(tokenizer, TokenizersBackend):
        raise ConfigurationError(
            f"tokenizer_mode=slow needs a SentencePiece tokenizer.model, and {source.path} has "
            "only a fast tokenizer. Use tokenizer_mode=auto."
        )
    return tokenizer


def _restore_splitting(tokenizer: Any, path: str, hub: dict[str, Any]) -> None:
    """transformers 5 splits a text as the tokenizer's class does, whatever tokenizer.json says.

    So a model that borrows GPT-2's class, as SmolLM2 does, would get ids that it wasn't trained on.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_stock = type(tokenizer).__module__.startswith("transformers.models.")
    if not (is_stock and backend and isinstance(backend.decoder, decoders.ByteLevel)):
        return
    try:
        file = cached_file(path, "tokenizer.json", **hub)
    except OSError:
        return
    stated = file and msgspec.json.decode(Path(file).read_bytes(), type=_Splitting).pre_tokenizer
    # A lone ByteLevel is what the class builds, and tokenizer_config.json may have adjusted it.
    if stated and stated.get("type") == "Sequence":
        hollow = {"pre_tokenizer": stated, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        backend.pre_tokenizer = Tokenizer.from_str(json.dumps(hollow)).pre_tokenizer


def _adopt_image_template(tokenizer: Any, path: str, hub: dict[str, Any]) -> None:
    """Older checkpoints keep the template that places images in their processor's file alone."""
    has_placeholder = any(
        "image" in str(token) for token in tokenizer.added_tokens_decoder.values()
    )
    if has_placeholder and "image" not in str(tokenizer.chat_template):
        with suppress(OSError):
            if file := cached_file(path, "chat_template.json", **hub):
                tokenizer.chat_template = json.loads(Path(file).read_bytes())["chat_template"]


def _load_sentencepiece(path: str, hub: dict[str, Any]) -> Any:
    """None if there is no such model. AutoTokenizer would ignore `use_fast` and convert it."""
    from graftwork_text_huggingface.slow import SentencePieceTokenizer

    try:
        cached_file(path, "tokenizer.model", **hub)
    except OSError:
        return None
    return SentencePieceTokenizer.from_pretrained(path, **hub)
