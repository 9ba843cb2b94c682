"""Token sampling in plain PyTorch."""
