"""Reads messages and prints replies. Only the replies go to standard output."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module

from graftwork import Engine
from graftwork.api import Command, ConfigurationError, RequestError
from graftwork_commands_chat import ChatOptions
from graftwork_commands_chat.partners import LocalModel, Partner, Piece, RemoteModel

DEFAULT_URL = "http://127.0.0.1:30000"
CLIENT_OPTIONS = {"model_path", "log_level", "plugins", "disable_plugins"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A terminal would obey these, so a model's are not shown."""


class ChatCommand(Command):
    @property
    def starts_engine(self) -> bool:
        return "model_path" in self.context.engine_options and self.context.options.url is None

    def run(self) -> int:
        options: ChatOptions = self.context.options
        engine_options = self.context.engine_options
        model = engine_options.get("model_path")
        if model and self.starts_engine:
            # The engine's notes on each request would land in the middle of replies.
            quiet = {"log_level": "warning"} if engine_options["log_level"] == "info" else {}
            with Engine(**{**engine_options, **quiet}) as engine:
                return Conversation(LocalModel(engine, options), options.system).hold()
        if unused := sorted(engine_options.keys() - CLIENT_OPTIONS):
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
            raise ConfigurationError(f"{flags} can't change a server. Use --model without --url.")
        partner = RemoteModel(DEFAULT_URL if options.url is None else options.url, model, options)
        return Conversation(partner, options.system).hold()


class Conversation:
    def __init__(self, partner: Partner, system: str | None) -> None:
        self._partner = partner
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._interactive = sys.stdin.isatty()

    def hold(self) -> int:
        if self._interactive:
            _note(f"Chatting with {self._partner.name}. /clear starts again; /exit or Ctrl-D ends.")
        for text in self._messages():
            if text.strip() in ("/exit", "/quit"):
                break
            if text.strip() == "/clear":
                self._turns.clear()
            elif text.strip() and not self._take_turn(text) and not self._interactive:
                return 1
        return 0

    def _messages(self) -> Iterator[str]:
        at_terminal = self._interactive and sys.stdout.isatty()
        if at_terminal:
            with suppress(ImportError):
                import_module("readline")  # Gives `input` line editing and history.
        with suppress(EOFError):
            while True:
                yield input("> " if at_terminal else "").strip("\ufeff\r")

    def _take_turn(self, text: str) -> bool:
        """Whether it was answered. If not, the conversation is as it was."""
        question, reply, reason = {"role": "user", "content": text}, "", None
        is_thinking = False
        try:
            with closing(self._partner.reply([*self._opening, *self._turns, question])) as pieces:
                for piece in pieces:
                    is_thinking = _show_thought(piece, is_thinking)
                    reply += piece.text
                    reason = piece.finish_reason or reason
                    _show(piece.text)
        except KeyboardInterrupt:
            if not self._interactive:
                raise
        except RequestError as error:
            _show("\n" if reply else "")
            _note(f"graftwork: {error}")
            return False
        _show("\n")
        if reason == "length":
            _note("[The reply reached --max-tokens or the end of the context.]")
        self._turns += [question, {"role": "assistant", "content": reply}]
        return True


def _show(text: str) -> None:
    print(CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


def _show_thought(piece: Piece, was_thinking: bool) -> bool:
    """Whether the line of thinking is still open."""
    is_open = was_thinking or bool(piece.thought)
    ends = is_open and bool(piece.text or piece.finish_reason)
    thought = CONTROL_CHARACTERS.sub("", piece.thought)
    print(thought, end="\n\n" if ends else "", file=sys.stderr, flush=True)
    return is_open and not ends


def _note(text: str) -> None:
    print(CONTROL_CHARACTERS.sub("", text), file=sys.stderr)
