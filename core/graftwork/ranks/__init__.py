"""Tensor parallelism: one scheduler, in the leader, and a share of the model in every rank."""
