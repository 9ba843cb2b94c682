"""Which options hold a secret, so that neither core nor the server shows its value."""


def names_a_secret(option: str) -> bool:
    return option.endswith(("_key", "_keys", "_password", "_secret", "_token"))
