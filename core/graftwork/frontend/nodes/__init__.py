"""One engine on several nodes: how they meet, and how they end together."""
