"""Keeps the credentials in a model's URL out of all that is shown."""

import re

# People paste passwords unescaped, and those of S3 hold slashes. Digits after the colon are a port.
_LOGIN = re.compile(r"^(?:[^/:@\[]*:(?!\d+(?:[/?]|$))[^@]*|[^/@?]*)(?:@[^/@?]*)*@")


def without_credentials(path: str) -> str:
    """A URL less its login and its query. Any other path stays as it is."""
    scheme, separator, rest = path.partition("://")
    return scheme + separator + _LOGIN.sub("", rest).partition("?")[0]
