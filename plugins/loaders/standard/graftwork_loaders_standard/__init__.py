"""The safetensors, pt and dummy checkpoint loaders."""
