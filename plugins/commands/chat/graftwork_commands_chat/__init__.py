"""`graftwork chat`: a conversation in the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class ChatOptions:
    """The conversation."""

    url: str | None = option(
        None, "An OpenAI-style server. Default: http://127.0.0.1:30000, or with --model none."
    )
    api_key: str | None = option(None, "The server's key. Default: $OPENAI_API_KEY.")
    system: str | None = option(None, "A system message to start with.")
    temperature: float | None = option(None, "Default: the checkpoint's.", minimum=0)
    max_tokens: int | None = option(None, "The longest reply. Default: no limit.", minimum=1)


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield Provider(
        "chat",
        "graftwork_commands_chat.command:ChatCommand",
        summary="Chat with a running server, or with --model.",
        options=ChatOptions,
    )
