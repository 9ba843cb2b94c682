"""The errors that Graftwork raises on purpose. Each message names a cause and a way out."""


class ConfigurationError(ValueError):
    """The engine can't start with these options, plugins or files."""


class RequestError(ValueError):
    """One request is invalid. None of its call is left running, and no other is affected."""


class EngineError(RuntimeError):
    """The engine failed while serving a valid request, or is no longer running."""


class OverloadedError(EngineError):
    """A valid request can't be taken now, as the queue is full or the memory is released."""
