"""`python -m sglang.bench_serving` is `graftwork bench --url`."""

import sys

from graftwork_compat_sglang import bench_flags
from graftwork_compat_sglang.commands import run

if __name__ == "__main__":
    run("bench", bench_flags.serving(sys.argv[1:]))
