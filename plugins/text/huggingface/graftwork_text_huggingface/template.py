"""Chooses the chat template, and renders it in transformers' sandbox."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from graftwork.api import Chat, ConfigurationError, RequestError
from graftwork_text_huggingface.built_in import BUILT_IN
from graftwork_text_huggingface.messages import normalize_messages, with_parts, with_text_arguments

_MAX_ERROR_LENGTH = 200
_PROBE = "Is this shown?"


class ChatTemplate:
    def __init__(self, tokenizer: Any, choice: str | None, *, adds_bos: bool) -> None:
        self._tokenizer = tokenizer
        self._templates = _by_name(tokenizer.chat_template)
        if choice is not None:
            self._templates = self._choose(choice, adds_bos)
            self._check_syntax(choice)
        # Variables travel as keywords, so these names would change the call and not the text.
        self._reserved = {
            *inspect.signature(type(tokenizer).apply_chat_template).parameters,
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            "conversations",
            "messages",
        } - {"documents"}

    @property
    def source(self) -> str:
        return "\n".join(self._templates.values())

    @property
    def for_saving(self) -> str | dict[str, str] | None:
        templates = self._templates
        return templates["default"] if templates.keys() == {"default"} else templates or None

    def render(self, chat: Chat) -> str:
        if reserved := self._reserved.intersection(chat.template_variables):
            raise RequestError(
                f"A request can't set {', '.join(sorted(reserved))} as a chat template variable."
            )
        template = self._template_for(chat)
        messages = normalize_messages(chat.messages, chat.has_images)
        if "developer" not in template:
            # OpenAI's newer name for it. Some templates drop a role that they don't know.
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        opening = ""
        if chat.continue_final_message and messages and messages[-1]["role"] == "assistant":
            opening = messages.pop()["content"]
            if not isinstance(opening, str):
                raise RequestError("A message with an image can't be continued. Add a user's turn.")
        if self._needs_parts:
            messages = list(map(with_parts, messages))
        if not messages:
            raise RequestError("messages must hold at least one message to answer.")
        try:
            tools = [dict(tool) for tool in chat.tools] if chat.tools else None
            apply = partial(self._apply, template, tools=tools, **chat.template_variables)
            try:
                return apply(messages) + opening
            except TypeError:
                # DeepSeek's templates add the arguments of a call to a text.
                return apply(with_text_arguments(messages)) + opening
        except Exception as error:
            reason = str(error)[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
            raise RequestError(f"The chat template can't render this chat: {reason}") from error

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images read only lists of parts, and drop a plain text unseen."""
        template, message = self._templates.get("default", ""), {"role": "user", "content": _PROBE}
        with suppress(Exception):  # It is free to refuse these chats.
            if "image" in template and _PROBE not in self._apply(template, [message]):
                return _PROBE in self._apply(template, [with_parts(message)])
        return False

    def _apply(self, template: str, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        return text

    def _template_for(self, chat: Chat) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                "This model has no default chat template. Send a plain prompt, or start the "
                f"engine with chat_template set to {self._choices()}."
            )
        return self._templates[name]

    def _choose(self, choice: str, adds_bos: bool) -> dict[str, str]:
        if choice in self._templates:
            return {"default": self._templates[choice]}
        if choice in BUILT_IN:
            return {"default": "{{ bos_token }}" * adds_bos + BUILT_IN[choice]}
        path = Path(choice).expanduser()
        try:
            return _read(path)
        except OSError as error:
            raise ConfigurationError(
                f"chat_template {choice[:_MAX_ERROR_LENGTH]!r} can't be read: {error.strerror}. "
                f"Give {self._choices()}."
            ) from None
        except UnicodeDecodeError:
            raise ConfigurationError(f"{path} is not UTF-8. Save it in that encoding.") from None
        except ValueError as error:
            raise ConfigurationError(f"The chat template {path} is not valid: {error}.") from None

    def _choices(self) -> str:
        return f"a .jinja or .json file, or one of: {', '.join([*self._templates, *BUILT_IN])}"

    def _check_syntax(self, choice: str) -> None:
        for template in self._templates.values():
            try:
                self._apply(template, [{"role": "user", "content": "Hello"}])
            except TemplateSyntaxError as error:
                raise ConfigurationError(
                    f"The chat template {choice} is not valid at line {error.lineno}: {error}"
                ) from None
            except Exception:
                continue  # It compiles, and is free to refuse this chat.


def _read(path: Path) -> dict[str, str]:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() != ".json":
        templates = _by_name(text)
    else:
        values = json.loads(text)
        templates = _by_name(values.get("chat_template") if isinstance(values, dict) else None)
        if not templates:
            raise ValueError('it needs a "chat_template" key that holds a Jinja template')
    if not any("messages" in template for template in templates.values()):
        raise ValueError("it never reads `messages`")
    return templates


def _by_name(templates: Any) -> dict[str, str]:
    """Accepts each form that transformers saves: a text, a mapping or a list of named ones."""
    if isinstance(templates, list) and all(isinstance(item, dict) for item in templates):
        templates = {str(item.get("name")): item.get("template") for item in templates}
    if not isinstance(templates, Mapping):
        templates = {"default": templates}
    # transformers leaves a file's byte-order mark in, and it would start every prompt.
    return {
        name: text.removeprefix("\ufeff")
        for name, text in templates.items()
        if isinstance(text, str) and text
    }
