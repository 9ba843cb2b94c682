"""Turns plans into tensors, runs the model and samples; the step loop that drives it all."""
