"""Hugging Face tokenizers and chat templates."""
