from graftwork import ServerArgs

__all__ = ["ServerArgs"]
