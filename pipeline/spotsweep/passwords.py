"""Keeping passwords out of what is stored and shown."""

import re

# After `user:` or `password=`. A reference to a variable is no secret.
IN_URL = re.compile(r"(://[^\s:/@]*):(?!\$\{\w+\}@)\S*@")
IN_QUERY = re.compile(r"(password=)(?!\$\{)[^\s&]*", re.IGNORECASE)


def without_password(text: str) -> str:
    return IN_QUERY.sub(r"\1", IN_URL.sub(r"\1@", text))
