"""The contracts for turning text into ids and ids into text. Both run in the front end."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftwork.api.errors import ConfigurationError, RequestError
from graftwork.api.loading import Source
from graftwork.api.providers import Context


@dataclass(frozen=True, kw_only=True)
class TokenizerContext(Context):
    source: Source


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    """In OpenAI's format."""
    tools: Sequence[Mapping[str, Any]] | None = None
    continue_final_message: bool = False
    """Have the model carry on from a final assistant message instead of starting a new one."""
    has_images: bool = False
    """Parts that are `{"type": "image"}` become the model's placeholder, and aren't refused."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Encoded:
    token_ids: Sequence[int]
    token_types: Sequence[int] = ()
    """One for each id, or none if the model takes none."""


class Tokenizer(ABC):
    """Called from several threads at once. Input that it can't take raises `RequestError`."""

    eos_token_ids: Sequence[int] = ()
    special_ids: Collection[int] = ()
    """The tokens that `skip_special_tokens` drops."""
    chat_template: str = ""
    """The source of its templates, by which parsers recognise the model's format."""

    def __init__(self, context: TokenizerContext) -> None:
        self.context = context

    @abstractmethod
    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """The ids of each text, never truncated or padded."""

    def encode_inputs(
        self, inputs: Sequence[str | tuple[str, str]], *, max_length: int | None = None
    ) -> list[Encoded]:
        """Texts or pairs for `encode` and `rerank`, with their special tokens.

        To meet `max_length`, the longer text loses its end, and the special tokens stay.
        """
        texts = [text for text in inputs if isinstance(text, str)]
        if max_length is not None or len(texts) < len(inputs):
            raise RequestError("This tokenizer can neither join nor cut texts. Use another one.")
        return [Encoded(token_ids=ids) for ids in self.encode(texts)]

    @abstractmethod
    def encode_chat(self, chat: Chat) -> list[int]:
        """The ids of a conversation up to where the model speaks, with no doubled BOS."""

    @abstractmethod
    def decode(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> str:
        """The text of `token_ids`. Partial characters become U+FFFD and unknown ids nothing."""

    def token_bytes(self, token_id: int) -> bytes:
        """What one token adds in the middle of a text, which may be part of a character."""
        return self.decode([token_id], skip_special_tokens=False).encode()

    def vocabulary(self, size: int) -> list[bytes]:
        """`token_bytes` of every id below `size`, for grammars. Called once, at start-up."""
        return [self.token_bytes(token_id) for token_id in range(size)]

    def save(self, directory: Path) -> None:
        """Write files from which a tokenizer like this one is loaded, chat template included."""
        raise ConfigurationError(
            f"{type(self).__name__} can't be saved. Leave it out with skip_tokenizer_init."
        )


@dataclass(frozen=True, kw_only=True)
class DetokenizerContext(Context):
    tokenizer: Tokenizer


@dataclass(frozen=True, kw_only=True)
class TextRequest:
    prompt_ids: Sequence[int] = ()
    """What the output continues: the prompt's text plus the stream's is the text of all ids."""
    stop: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


@dataclass(frozen=True)
class TextDelta:
    text: str
    """Whole characters that are safe to show: no part of what may yet become a stop."""
    num_tokens: int
    """How many of the pushed ids count: all, or those up to the one that completed a stop."""
    matched: str | None = None
    """The stop string or pattern that has ended the stream."""


class TextStream(ABC):
    """One request's output. The joined deltas are the same however its ids are split."""

    @abstractmethod
    def push(self, token_ids: Sequence[int], *, final: bool = False) -> TextDelta:
        """Add ids. `final` releases held text. Not called again after `final` or a match."""


class Detokenizer(ABC):
    def __init__(self, context: DetokenizerContext) -> None:
        self.context = context

    @abstractmethod
    def open(self, request: TextRequest) -> TextStream:
        """Start a stream, on any thread. A stop that can't be used raises `RequestError`."""
