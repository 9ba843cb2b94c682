"""Sort-free token sampling in Triton."""
