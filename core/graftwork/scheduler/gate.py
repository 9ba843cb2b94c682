"""Whether the scheduler may plan steps and take requests."""


class Gate:
    """Each feature stops the scheduler under a name of its own, and lifts only that stop."""

    def __init__(self) -> None:
        self.stops: dict[str, str | None] = {}
        """While there is one, no step is planned. Each may have a refusal for new requests."""

    def close(self, name: str, refusal: str | None = None) -> None:
        self.stops[name] = refusal

    def open(self, name: str) -> None:
        self.stops.pop(name, None)

    @property
    def refusal(self) -> str | None:
        """A stop without a refusal promises that its owner will go on, so requests may wait."""
        refusals = list(self.stops.values())
        return refusals[0] if refusals and all(refusals) else None
