"""Data parallelism: a process that looks like one step loop to front ends, and feeds several."""
