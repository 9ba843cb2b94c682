"""An incremental detokenizer with stop strings and patterns."""
