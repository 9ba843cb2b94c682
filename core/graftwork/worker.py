"""The child process that runs the step loop: `python -m graftwork.worker DIRECTORY [DP_RANK]`.

The directory holds the sockets and the engine's options. Standard input is a pipe that the parent
holds open and never writes to. With several replicas the engine's child is their dispatcher, or on
another node its relay, and starts one of these for each replica that has ranks there. One whose
replica is led from another node only looks after those ranks.
"""

import sys
from contextlib import closing
from pathlib import Path

from graftwork.api import ConfigurationError, EngineError
from graftwork.child import become_child, freeze_heap
from graftwork.frontend.logs import set_log_level
from graftwork.registry import Setup
from graftwork.registry.building import naming_failures
from graftwork.registry.nodes import local_ranks, locate
from graftwork.registry.options import build_options
from graftwork.registry.settings import ProcessOptions, ReplicaOptions
from graftwork.transport.messages import Failed
from graftwork.transport.switchboard import Switchboard


def main(directory: Path, dp_rank: int | None = None) -> None:
    given = become_child(directory, owns_directory=True)
    if dp_rank:
        given["show_progress"] = False  # Their bars would overwrite each other.
    origin = "" if dp_rank is None else f" DP{dp_rank}"
    set_log_level(build_options(ProcessOptions, given).log_level, origin)
    with closing(Switchboard(directory)) as link:
        try:
            setup = Setup(given)
        except ConfigurationError as error:
            # The parent accepted these options, so only what can be imported differs.
            hint = "A plugin that a child process can't import needs in_process=True."
            link.send(Failed(f"{error}\n{hint}", misconfigured=True))
            return
        try:
            with naming_failures("The engine's child process"):
                _take_role(setup, link, directory, dp_rank)
        except (ConfigurationError, EngineError) as error:
            link.send(Failed.of(error))


def _take_role(setup: Setup, link: Switchboard, directory: Path, dp_rank: int | None) -> None:
    if dp_rank is None and setup.get(ReplicaOptions).num_replicas > 1:
        from graftwork.replicas.dispatcher import dispatch
        from graftwork.replicas.launch import relay

        (relay if locate(setup).rank else dispatch)(setup, link, directory)
        return
    if 0 not in local_ranks(setup, dp_rank or 0):
        from graftwork.ranks.keeper import keep

        keep(setup, link, directory, dp_rank or 0)
        return
    if setup.get(ReplicaOptions).is_split:
        from graftwork.ranks.leader import lead

        lead(setup, link, directory, dp_rank or 0, freeze_heap)
        return
    from graftwork.assembly.startup import serve

    serve(setup, link, dp_rank or 0, once_ready=freeze_heap)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
