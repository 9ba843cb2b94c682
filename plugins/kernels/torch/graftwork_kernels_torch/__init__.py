"""Every Graftwork op in plain PyTorch."""
