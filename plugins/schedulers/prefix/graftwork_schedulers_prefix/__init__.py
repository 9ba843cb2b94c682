"""The lpm and dfs-weight scheduling policies."""
