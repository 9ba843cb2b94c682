"""`python -m sglang.bench_offline_throughput` is `graftwork bench --model`."""

import sys

from graftwork_compat_sglang import bench_flags
from graftwork_compat_sglang.commands import run

if __name__ == "__main__":
    run("bench", bench_flags.offline(sys.argv[1:]))
