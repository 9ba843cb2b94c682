"""Passes messages between the front ends and the replicas.

All pass through one thread, so the balancer sees every request, and every replica gets the calls in
the same order, as a collective broadcast needs.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from graftwork.api import (
    BalancerContext,
    ConfigurationError,
    EngineError,
    LoopFigures,
    RequestError,
)
from graftwork.registry import Setup
from graftwork.registry.settings import ReplicaOptions
from graftwork.replicas.calls import merge, spread
from graftwork.replicas.launch import Replicas
from graftwork.replicas.placement import Placement
from graftwork.transport.commands import Observe, Update
from graftwork.transport.messages import (
    Abort,
    Call,
    Ending,
    Failed,
    Figures,
    FromLoop,
    Outputs,
    Place,
    Placed,
    Progress,
    ReplicaChanged,
    Reply,
    Stop,
    Submit,
)
from graftwork.transport.switchboard import Switchboard

logger = logging.getLogger("graftwork")


def dispatch(setup: Setup, front: Switchboard, directory: Path) -> None:
    """Send `Ready` and run until `Stop`, or until no replica is left. Leaves none running."""
    layout = setup.get(ReplicaOptions)
    try:
        entry = setup.choose("balancer")
        with closing(Replicas(setup, front, directory)) as replicas:
            ready = replicas.wait_until_ready()
            context = BalancerContext(
                num_replicas=layout.num_replicas,
                page_size=ready.resolved["page_size"],
                pool_tokens=ready.limits.pool_tokens,
            )
            placement = Placement(setup.build(entry, context), replicas.live)
            resolved = ready.resolved | {"load_balance_method": entry.name}
            front.send(
                replace(ready, resolved=resolved, providers=[*ready.providers, *setup.built])
            )
            _Dispatcher(front, replicas, placement, layout).run()
            replicas.stop()
    except (ConfigurationError, EngineError) as error:
        front.send(Failed.of(error))
    except Exception as error:
        logger.exception("The dispatcher has failed.")
        front.send(Failed.of(error))


class _Dispatcher:
    def __init__(
        self, front: Switchboard, replicas: Replicas, placement: Placement, layout: ReplicaOptions
    ) -> None:
        self._front = front
        self._replicas = replicas
        self._live = replicas.live
        self._placement = placement
        self._num_ranks = layout.num_ranks
        self._num_partners = layout.num_partners
        self._calls: dict[int, tuple[Call, dict[int, Reply]]] = {}
        self._figures = {rank: LoopFigures(dp_rank=rank) for rank in self._live}

    def run(self) -> None:
        while True:
            for rank, news in self._replicas.receive():
                self._pass_on(rank, news)
            for message in self._front.receive(0):
                match message:
                    case Submit():
                        self._submit(message)
                    case Abort():
                        self._abort(message)
                    case Call():
                        self._call(message)
                    case Stop():
                        return

    def _submit(self, message: Submit) -> None:
        shares, places, refused = defaultdict(list), [], []
        for spec in message.requests:
            if (rank := self._placement.place(spec)) is None:
                reason = f"Replica {spec.dp_rank} has stopped. Name another, or none."
                refused.append(Progress(spec.id, [], ending=Ending("overloaded", reason)))
            else:
                shares[rank].append(spec)
                places.append(Place(spec.id, rank))
        for rank in self._with_partners(shares):
            self._replicas.send(rank, Submit(shares[rank]))
        self._front.send(Placed(places))
        if refused:
            self._front.send(Outputs(refused))

    def _abort(self, message: Abort) -> None:
        shares = {rank: self._placement.among(rank, message.ids) for rank in self._live}
        for rank in self._with_partners(rank for rank, ids in shares.items() if ids):
            self._replicas.send(rank, Abort(shares[rank]))

    def _with_partners(self, ranks: Iterable[int]) -> set[int]:
        """Replicas that share experts wake and end together, and count their messages for that."""
        size = self._num_partners
        return {rank // size * size + index for rank in ranks for index in range(size)}

    def _call(self, call: Call) -> None:
        try:
            each = spread(call.command, self._live, self._num_ranks)
        except RequestError as error:
            self._front.send(Reply(call.id, refusal=str(error)))
            return
        self._calls[call.id] = call, {}
        for rank, command in each.items():
            self._replicas.send(rank, Call(call.id, command))
        if isinstance(call.command, Observe):
            for figures in self._figures.values():
                self._front.send(Figures(figures))

    def _pass_on(self, rank: int, message: FromLoop) -> None:
        match message:
            case Failed(message=fate):
                self._lose(rank, fate)
                for partner in sorted(self._with_partners([rank]) - {rank}):
                    self._lose(partner, f"It shared experts with replica {rank}. {fate}")
            case Outputs():
                self._placement.advance(rank, message.progress)
                self._front.send(message)
            case Figures():
                self._report(rank, message.figures)
            case Reply():
                call, replies = self._calls[message.id]
                replies[rank] = message
                version = call.command.weight_version if isinstance(call.command, Update) else None
                if version and message.refusal is None:
                    # This one goes on with new weights while others finish requests with the old.
                    self._front.send(ReplicaChanged(rank, weight_version=version))
                self._settle(message.id)
            case _:
                self._front.send(message)

    def _report(self, rank: int, figures: LoopFigures) -> None:
        self._figures[rank] = dataclasses.replace(figures, dp_rank=rank)
        self._front.send(Figures(self._figures[rank]))

    def _settle(self, call_id: int) -> None:
        """A replica that has stopped has no say: the answer is about those that serve."""
        call, replies = self._calls[call_id]
        if not self._live.keys() <= replies.keys():
            return
        del self._calls[call_id]
        try:
            value = merge(
                call.command, {rank: replies[rank] for rank in self._live}, self._num_ranks
            )
        except RequestError as error:
            self._front.send(Reply(call_id, refusal=str(error)))
        else:
            self._front.send(Reply(call_id, value))

    def _lose(self, rank: int, fate: str) -> None:
        if len(self._live) == 1:
            raise EngineError(f"Replica {rank}, the last, has stopped. {fate}")
        reason = f"Replica {rank} has stopped. {fate}"
        self._replicas.kill(rank, reason)
        logger.error("%s %d of %d still serve.", reason, len(self._live), len(self._figures))
        self._front.send(ReplicaChanged(rank, loss=reason))
        last = self._figures[rank]
        totals = LoopFigures(num_steps=last.num_steps, num_retractions=last.num_retractions)
        self._report(rank, dataclasses.replace(totals, is_lost=True))
        if ids := self._placement.remove(rank):
            ending = Ending("error", reason)
            self._front.send(Outputs([Progress(id_, [], ending=ending) for id_ in ids]))
        for call_id in tuple(self._calls):
            self._settle(call_id)
