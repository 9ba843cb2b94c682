"""Builds a step loop from the options, once: providers, model, pools, runner and scheduler."""
