"""Runs Graftwork on a CPU."""
