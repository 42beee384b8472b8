"""Checking one point of a sweep file, and saying what is wrong in the file's own terms."""

from typing import Any

from pydantic import ValidationError

from spotsweep.errors import BadInput, suggest
from spotsweep.spec import space
from spotsweep.spec.config import SWEEPABLE, Config


def validate(point: dict[str, Any]) -> Config:
    try:
        return Config.model_validate({"data": {}, **point})
    except ValidationError as invalid:
        raise BadInput(_explain(invalid.errors()[0])) from None


def _explain(error: Any) -> str:
    if error["type"] == "refused":
        return f"{'.'.join([*error['loc'], error['ctx']['key']])}: {error['msg']}"
    key, given = ".".join(map(str, error["loc"][:2])), error["input"]
    if error["type"] == "missing":
        return f"{key}: is required. Name a folder of images, or digits."
    if error["type"] == "model_type":
        return f"{key}: is a section, not {given!r}. Indent its keys under it, each as `key: value`."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
    if error["type"] == "int_from_float":
        return f"{key}: should be a whole number. Sweep it with choice or int."
    if isinstance(given, dict) and given:
        return f"{key}: {next(iter(given))} is no way to sweep. {suggest(next(iter(given)), space.KINDS)}"
    if isinstance(given, list) and space.is_under(key, *SWEEPABLE):
        return f"{key}: is a list. To sweep it, write {{choice: {given}}}."
    if isinstance(given, str) and error["type"].endswith("_parsing") and any(map(str.isdigit, given)):
        return f"{key}: {problem}, not {given!r}. Write it with a decimal point and no unit or separator."
    return f"{key}: {problem}, not {given!r}."
