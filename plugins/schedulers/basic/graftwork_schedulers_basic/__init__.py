"""The fcfs, lof and random scheduling policies."""
