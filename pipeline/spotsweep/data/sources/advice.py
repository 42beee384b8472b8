"""Telling the user which line of the sweep file settles a question about the data."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping

PLAIN_YAML = re.compile(r"(?!(true|false|null|0\d+|\d+\.\d*)$)[\w^(](?!.*(: | #|[: ]$)).*", re.IGNORECASE)


def how_to_set(settings: Mapping[str, object]) -> str:
    """Spells keys of the `data` section both for the sweep file and for the command line."""
    values = {key: _yaml(value) for key, value in settings.items()}
    lines = " and ".join(f"`{key}: {value}`" for key, value in values.items())
    options = " ".join(f"--set data.{key}={shlex.quote(value)}" for key, value in values.items())
    return f"add {lines} under `data:`, or pass {options}"


def alternatives(choices: Iterable[tuple[str, Mapping[str, object]]]) -> str:
    """Gives a line for each choice: what it selects, and the settings that select it."""
    return "".join(f"\n  For {what}, {how_to_set(settings)}" for what, settings in choices)


def some_of(values: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(values))
    shown = ", ".join(distinct[:most])
    return f"{shown}, ..." if len(distinct) > most else shown


def _yaml(value: object) -> str:
    if isinstance(value, str) and PLAIN_YAML.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False)
