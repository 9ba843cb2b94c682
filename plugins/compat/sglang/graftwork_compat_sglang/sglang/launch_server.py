"""`python -m sglang.launch_server` is `graftwork serve`."""

import sys

from graftwork_compat_sglang.commands import run

if __name__ == "__main__":
    run("serve", sys.argv[1:])
