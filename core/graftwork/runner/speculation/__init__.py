"""The runner's half of speculation."""
