"""What nodes say to each other, from their first meeting to their end."""

import logging
import shutil

import msgspec

from graftwork.api import ConfigurationError, EngineError
from graftwork.frontend.hosts import POLL_SECONDS
from graftwork.frontend.nodes import facts
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher, locate
from graftwork.registry.settings import ModelOptions
from graftwork.transport.messages import Failed
from graftwork.transport.sockets import private_directory

logger = logging.getLogger("graftwork")


class Told(msgspec.Struct, tag=True):
    """To node 0, which answers with `Agreed` once all have told it the same."""

    facts: facts.Facts


class Agreed(msgspec.Struct, tag=True):
    random_seed: int | None
    """Unless it is given, each engine draws its own."""


class Serving(msgspec.Struct, tag=True):
    """From node 0, when all ranks are ready."""


class Leaving(msgspec.Struct, tag=True):
    """Asks node 0 to finish its requests and end."""


class Ended(msgspec.Struct, tag=True):
    """Node 0 passes on the first failure that it learns of, so that all give the same cause."""

    failure: Failed | None


Message = Told | Agreed | Serving | Leaving | Ended


class Meeting:
    """Exists once all nodes have come, with the same program and checkpoint."""

    def __init__(self, setup: Setup) -> None:
        self.node = locate(setup)
        self.random_seed = setup.get(ModelOptions).random_seed
        self.directory = private_directory()
        """For this node's ranks."""
        try:
            self._link = build_launcher(setup, self.directory).link_nodes()
        except BaseException:
            shutil.rmtree(self.directory, ignore_errors=True)
            raise
        self._failure: Failed | None = None
        try:
            self._agree_on(facts.of_program(setup))
            self._agree_on(facts.of_checkpoint(setup))
        except BaseException as error:
            self.end(self._failure or self.own_failure(error))
            raise
        logger.info("All %d nodes have met. This is node %d.", self.node.count, self.node.rank)

    def send(self, message: Message, only_to: int | None = None) -> None:
        """To node 0, or from there to the others."""
        for node in [0] if self.node.rank else range(1, self.node.count):
            if only_to in (None, node):
                self._link.send(node, msgspec.msgpack.encode(message))

    def receive(self, timeout: float) -> tuple[int, Message | None]:
        """A node, and what it said if any has. Its loss comes as `Ended`."""
        match self._link.receive(timeout):
            case node, EngineError() as error:
                return node, Ended(Failed(str(error), misconfigured=False))
            case node, bytes(data):
                try:
                    return node, msgspec.msgpack.decode(data, type=Message)
                except msgspec.DecodeError:
                    text = "The nodes run different versions of Graftwork."
                    return node, Ended(Failed(text, misconfigured=True))
        return 0, None

    def own_failure(self, cause: BaseException | Failed) -> Failed:
        if not isinstance(cause, Failed):
            text = str(cause) if isinstance(cause, Exception) else "It was stopped."
            cause = Failed(text, isinstance(cause, ConfigurationError))
        return Failed(f"Node {self.node.rank}: {cause.message}", cause.misconfigured)

    def end(self, failure: Failed | None) -> None:
        self.send(Ended(failure))
        self._link.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _agree_on(self, ours: facts.Facts) -> None:
        if self.node.rank:
            self.send(Told(ours))
            if isinstance(answer := self._next()[1], Agreed):
                self.random_seed = answer.random_seed
            return
        others: dict[int, facts.Facts] = {}
        while len(others) < self.node.count - 1:
            node, message = self._next()
            if isinstance(message, Told):
                others[node] = message.facts
        if found := facts.differences(ours, others):
            lines = "".join(f"\n  {line}" for line in found)
            advice = "Start them all with the same version, options and checkpoint."
            self._failure = Failed(f"The nodes differ:{lines}\n{advice}", misconfigured=True)
            raise self._failure.as_error()
        self.send(Agreed(self.random_seed))

    def _next(self) -> tuple[int, Message]:
        """Takes as long as a download may."""
        while True:
            node, message = self.receive(POLL_SECONDS)
            if isinstance(message, Ended):
                self._failure = message.failure or Failed(f"Node {node} was stopped.", False)
                raise self._failure.as_error()
            if message:
                return node, message
