"""Holds requests to their grammars and thinking budgets."""
