class UnsupportedError(Exception):
    """Why the model can't run here, as a clause about it: "it has cross-attention"."""
