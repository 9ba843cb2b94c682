"""Runs Graftwork on an NVIDIA GPU."""
