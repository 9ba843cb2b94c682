"""Runs Graftwork without a prefix cache."""
