"""The other side of the conversation: a server, or an engine in this process."""

import json
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Protocol
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from graftwork import Engine
from graftwork.api import Chat, ConfigurationError, EngineError, PieceKind, RequestError
from graftwork_commands_chat import ChatOptions

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Piece:
    text: str
    finish_reason: str | None
    thought: str = ""


class Partner(Protocol):
    name: str

    def reply(self, messages: Messages) -> Generator[Piece, None, None]:
        """Closing it stops the model. A `RequestError` leaves the partner usable."""


class LocalModel:
    def __init__(self, engine: Engine, options: ChatOptions) -> None:
        if engine.tokenizer is None:
            raise ConfigurationError("A chat needs a tokenizer. Leave out --skip-tokenizer-init.")
        self.name = engine.model_info.served_model_name
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._sampling = {
            **engine.model_info.sampling_defaults,
            **_given(temperature=options.temperature),
            "max_new_tokens": options.max_tokens,
        }

    def reply(self, messages: Messages) -> Generator[Piece, None, None]:
        prompt, parsers = self._tokenizer.encode_chat(Chat(messages=messages)), self._engine.parsers
        thinking = parsers.reasoning and parsers.reasoning.open(parsers.thinking_after(prompt))
        chunks = self._engine.generate(
            input_ids=prompt,
            # The markers of thinking may be special tokens.
            sampling_params=self._sampling | {"skip_special_tokens": thinking is None},
            stream=True,
            incremental=True,
            continues_prompt=False,
        )
        with closing(chunks):
            for chunk in chunks:
                reason = (chunk["meta_info"]["finish_reason"] or {}).get("type")
                parts = {PieceKind.TEXT: "" if thinking else chunk["text"], PieceKind.THOUGHT: ""}
                for part in thinking.push(chunk["text"], final=bool(reason)) if thinking else ():
                    parts[part.kind] += part.text
                yield Piece(parts[PieceKind.TEXT], reason, parts[PieceKind.THOUGHT])


class RemoteModel:
    def __init__(self, url: str, name: str | None, options: ChatOptions) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigurationError(f"--url must start with http:// or https://, unlike {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._key = options.api_key or os.environ.get("OPENAI_API_KEY")
        self._sampling = _given(temperature=options.temperature, max_tokens=options.max_tokens)
        self.name = name or self._first_model()

    def reply(self, messages: Messages) -> Generator[Piece, None, None]:
        body = {"model": self.name, "messages": messages, "stream": True, **self._sampling}
        finished = False
        for line in self._read("/v1/chat/completions", body):
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            try:
                event = dict(json.loads(data))
            except (ValueError, TypeError):
                raise RequestError(f"What {self._url} sent is not a chat stream.") from None
            if event.get("error"):
                raise RequestError(_message(data))
            for choice in event.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                delta = choice.get("delta") or {}
                text, thought = delta.get("content") or "", delta.get("reasoning_content") or ""
                yield Piece(text, choice.get("finish_reason"), thought)
        if not finished:
            raise RequestError("The server ended the reply early.")

    def _first_model(self) -> str:
        try:
            return str(json.loads(b"".join(self._read("/v1/models")))["data"][0]["id"])
        except RequestError as error:
            raise EngineError(str(error)) from None
        except (ValueError, LookupError, TypeError):
            raise EngineError(f"{self._url} lists no model. Name one with --model.") from None

    def _read(self, path: str, body: object = None) -> Iterator[bytes]:
        try:
            content = None if body is None else json.dumps(body).encode()
            request = Request(self._url + path, content, {"Content-Type": "application/json"})
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urlopen(request) as response:
                yield from response
        except HTTPError as error:
            hint = " Give its key with --api-key." if error.code == 401 else ""
            reason = _message(error.read(4096))
            raise RequestError(f"The server answered {error.code}: {reason}{hint}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise RequestError(
                f"Can't reach {self._url}: {getattr(error, 'reason', error)}. "
                "Start `graftwork serve`, or give --url or --model."
            ) from None


def _message(body: bytes) -> str:
    """What an error body says, in any of the forms that servers give it."""
    try:
        found = json.loads(body)
        found = found.get("error") or found
        return str(found["message"] if isinstance(found, dict) else found)
    except (ValueError, AttributeError, KeyError):
        return body.decode(errors="replace").strip()


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
