"""Turns a call's arguments into checked requests, which the step loop can trust."""
