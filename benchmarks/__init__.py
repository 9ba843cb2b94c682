"""Speed measurements, all through the public `Engine`. `docs/performance.md` has the results."""
