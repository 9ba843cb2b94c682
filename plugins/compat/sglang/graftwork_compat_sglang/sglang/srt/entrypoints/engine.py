from graftwork import Engine

__all__ = ["Engine"]
