"""Fused transformer blocks in Triton."""
