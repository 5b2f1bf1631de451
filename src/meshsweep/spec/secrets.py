"""Recognising credentials, so that they reach no file."""

import re

_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY|CREDENTIALS?|AUTH)(?:_|$)", re.IGNORECASE)
_URL_LOGIN = re.compile(r"://[^/\s]+@")


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable looks like a credential."""
    return bool(_SECRET_NAME.search(name) or _URL_LOGIN.search(value))
