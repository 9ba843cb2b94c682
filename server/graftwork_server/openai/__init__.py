"""OpenAI's routes, with SGLang's extensions."""
