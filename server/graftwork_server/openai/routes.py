"""The provider of OpenAI's routes."""

from collections.abc import Iterable

from fastapi import APIRouter

from graftwork_server.contract import Routes
from graftwork_server.openai import chat, completions, embeddings, models, score, tokens


class OpenAIRoutes(Routes):
    def routers(self) -> Iterable[APIRouter]:
        return [part.router for part in (completions, chat, embeddings, models, score, tokens)]
