"""Paged and shared-prefix attention in Triton."""
