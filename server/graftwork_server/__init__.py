"""Graftwork's HTTP server, with SGLang's and OpenAI's routes."""
