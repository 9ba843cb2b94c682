"""The caller's side of the engine: validate, tokenize, submit, detokenize, stream."""
