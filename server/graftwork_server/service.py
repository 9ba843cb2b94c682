"""What the routes share."""

import time
from typing import Self

from fastapi import HTTPException, Request

from graftwork import Engine
from graftwork_server.options import ServerOptions


class Service:
    """The server's options, and the engine once it has loaded."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.started = int(time.time())
        """Internal."""
        self._engine: Engine | None = None

    @classmethod
    def of(cls, request: Request) -> Self:
        """Internal. A plugin has `context.service`."""
        service: Self = request.app.state.service
        return service

    def attach(self, engine: Engine) -> None:
        self._engine = engine

    def adapter_in(self, model: str | None) -> str | None:
        """The adapter in a `model` that is the served name, a colon and more."""
        prefix = f"{self.engine.model_info.served_model_name}:"
        return model.removeprefix(prefix) if model and model.startswith(prefix) else None

    @property
    def is_ready(self) -> bool:
        return self._engine is not None and self._engine.is_alive

    @property
    def engine(self) -> Engine:
        """While the model loads, this raises what becomes a 503."""
        if self._engine is None:
            raise HTTPException(503, "The model is still loading. Wait until /health answers 200.")
        return self._engine
