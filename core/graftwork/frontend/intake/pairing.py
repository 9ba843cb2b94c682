"""Checks the `bootstrap_*` fields, and makes a request the half that this server does."""

import dataclasses
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from graftwork.api import Capability, OverloadedError, RequestError
from graftwork.frontend.intake.arguments import BOOTSTRAP_NAMES, Arguments
from graftwork.frontend.intake.checks import convert, plain
from graftwork.registry import Setup
from graftwork.registry.settings import DisaggregationOptions, ProviderOptions
from graftwork.transport.messages import Bootstrap, Ending, RequestSpec

logger = logging.getLogger("graftwork")


class _Fields(Struct):
    bootstrap_host: Annotated[str, Meta(pattern=r"\A[\w.:\[\]-]{1,255}\Z")] = ""
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    bootstrap_room: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


class Pairing:
    def __init__(self, setup: Setup) -> None:
        options = setup.get(DisaggregationOptions)
        self.role = options.role
        self._default_port = options.disaggregation_bootstrap_port
        balancer = setup.named("balancer")
        self._routes_by_room = bool(
            balancer and Capability.BOOTSTRAP_ROOMS in balancer.provider.capabilities
        )
        self._has_peer = False
        if self.role:
            self._has_peer = Capability.ALONE not in setup.choose("transfer").provider.capabilities
        _warn_about_unused_options(options, setup.get(ProviderOptions))

    def half(
        self, spec: RequestSpec, arguments: Arguments, place: int, sample: int, n: int
    ) -> RequestSpec:
        """For one of the `n` samples of the prompt at `place`. Both servers get the same fields."""
        given = arguments.bootstrap
        if arguments.is_probe or not (self.role or any(v is not None for v in given.values())):
            return spec
        count, index = len(arguments.prompts), place * n + sample
        fields = convert({k: _pick(k, v, count, n, index) for k, v in given.items()}, _Fields)
        if not self.role:
            self._check_without_a_role(fields)
            return replace(spec, bootstrap_room=fields.bootstrap_room)
        if spec.return_hidden_states:
            raise RequestError(
                "return_hidden_states can't be used with disaggregation_mode, as the prompt's "
                "states stay on the prefill server."
            )
        rooms = given["bootstrap_room"]
        sharing = count * n // (len(rooms) if isinstance(rooms, list | tuple) else 1)
        bootstrap = self._bootstrap(fields, index % sharing)
        spec = replace(spec, bootstrap_room=fields.bootstrap_room, bootstrap=bootstrap)
        if self.role == "decode":
            return spec
        return replace(spec, max_new_tokens=0, guide=None, processors=None)

    @contextmanager
    def sharing_refusals(
        self, given: Mapping[str, Any], post: Callable[[RequestSpec], None]
    ) -> Iterator[None]:
        """The other server may have accepted a call that is refused here, and would wait.

        It is enough to tell the first request, since one that fails ends its whole call.
        """
        try:
            yield
        except (RequestError, OverloadedError) as error:
            if self._has_peer:
                with suppress(RequestError):  # The fields themselves may be at fault.
                    post(self._messenger(given, error))
            raise

    def _messenger(self, given: Mapping[str, Any], error: Exception) -> RequestSpec:
        fields = convert({name: _first(plain(given[name])) for name in BOOTSTRAP_NAMES}, _Fields)
        message = str(error)[:500].encode(errors="replace").decode()
        refusal = Ending("overloaded" if isinstance(error, OverloadedError) else "invalid", message)
        return RequestSpec(
            id=uuid.uuid4().hex,
            token_ids=bytes(4),
            max_new_tokens=0,
            bootstrap_room=fields.bootstrap_room,
            bootstrap=replace(self._bootstrap(fields, 0), refusal=refusal),
        )

    def _bootstrap(self, fields: _Fields, sample: int) -> Bootstrap:
        lacks_host = self.role == "decode" and not fields.bootstrap_host
        if self._has_peer and (lacks_host or fields.bootstrap_room is None):
            raise RequestError(
                f"This is a {self.role} server, and the request has no "
                f"{'bootstrap_room' if fields.bootstrap_room is None else 'bootstrap_host'}. "
                "Send it through `graftwork proxy` or a router."
            )
        port = fields.bootstrap_port or self._default_port
        return Bootstrap(host=fields.bootstrap_host, port=port, sample=sample)

    def _check_without_a_role(self, fields: _Fields) -> None:
        for name in BOOTSTRAP_NAMES:
            is_used = name == "bootstrap_room" and self._routes_by_room
            if getattr(fields, name) not in (None, "") and not is_used:
                raise RequestError(
                    f"{name} is not supported without disaggregation_mode. Leave it out."
                )


def _pick(name: str, value: Any, count: int, n: int, index: int) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) not in (count, count * n):
        raise RequestError(
            f"{name} has {len(value)} items for {count} prompts and n={n}. "
            "Give one value, or one for each prompt, or one for each sample."
        )
    return plain(value[index if len(value) == count * n else index // n])


def _first(value: Any) -> Any:
    return plain(value[0]) if isinstance(value, list | tuple) and value else value


def _warn_about_unused_options(options: DisaggregationOptions, chosen: ProviderOptions) -> None:
    if options.role == "prefill" and chosen.speculative_algorithm:
        logger.warning("speculative_algorithm has no effect on a prefill server.")
    if options.role:
        return
    for field in dataclasses.fields(options):
        if getattr(options, field.name) != field.default:
            logger.warning("%s has no effect without disaggregation_mode.", field.name)
