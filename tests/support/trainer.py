"""A trainer's side of a weight update group, made with torch's own helper as RL frameworks do.

Run as `trainer.py PORT BACKEND [SIZE]`. For each input line, it broadcasts that safetensors file.
"""

import sys
from datetime import timedelta

from safetensors.torch import load_file
from torch import distributed
from torch.distributed import distributed_c10d


def main(port, backend, size="2"):
    size = int(size)
    name, timeout = "weight_update_group", timedelta(seconds=60)
    store, _, _ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store = distributed.PrefixStore(name, store)
    group, _ = distributed_c10d._new_process_group_helper(
        size, 0, [], distributed.Backend(backend), store, group_name=name, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    for line in sys.stdin:
        tensors = load_file(line.strip(), device="cpu" if backend == "gloo" else "cuda")
        for _, tensor in sorted(tensors.items()):
            distributed.broadcast(tensor, 0, group=group)


if __name__ == "__main__":
    main(*sys.argv[1:])
