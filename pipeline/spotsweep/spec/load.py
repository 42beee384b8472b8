"""Reading and writing sweep files."""

import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from spotsweep.errors import BadInput
from spotsweep.spec.space import KINDS
from spotsweep.spec.spec import Spec, Tree

MAX_BYTES = 100_000
MAX_VALUES = 20_000  # Aliases can make a small file enormous.


def load(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Read a sweep file, with `key=value` overrides."""
    with blaming(path):
        return as_spec(_read(path), usable_name(path.stem), overrides)


def as_spec(written: Tree, default_name: str, overrides: Sequence[str]) -> Spec:
    given = {key: value for key, value in written.items() if value is not None}
    return Spec(with_overrides({"name": default_name} | given, overrides))


def with_overrides(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Return a copy of the tree with each `key=value` set."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise BadInput(f"--set {override}: write it as key=value.")
        is_glob = value.startswith("*")  # YAML would take it for an alias.
        tree = _assign(tree, key.strip().split("."), value if is_glob else parse_yaml(value))
    return tree


def as_plain(value: Any) -> Any:
    """Return a value in JSON's types. Paths become text, and NumPy's numbers and arrays become Python's."""

    def convert(other: Any) -> Any:
        if isinstance(other, PathLike):
            return fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise BadInput(f"A sweep's settings cannot hold a {type(other).__name__}. Use text, numbers, lists and dicts.")

    return json.loads(json.dumps(value, default=convert))


def as_assignments(overrides: Mapping[str, Any] | None) -> list[str]:
    """Return the overrides of a Python call as `--set` takes them."""
    return [f"{key}={json.dumps(as_plain(value), ensure_ascii=False)}" for key, value in (overrides or {}).items()]


def usable_name(text: str) -> str:
    """Turn any text into a valid name for a sweep."""
    name = re.sub(r"[^\w .-]", "_", unicodedata.normalize("NFC", text))
    return name.lstrip(" .-")[:80] or "sweep"


class _AxesOnOneLine(SafeRepresenter):
    def represent_mapping(self, tag: Any, mapping: Any, flow_style: Any = None) -> Any:
        return super().represent_mapping(tag, mapping, flow_style=any(kind in mapping for kind in KINDS))


def dump(tree: Tree) -> str:
    """Return a tree as YAML, with its keys in their own order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _AxesOnOneLine
    yaml.default_flow_style = False
    yaml.width = sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the sweep file in any complaint about its contents."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _read(path: Path) -> Tree:
    if not path.is_file():
        raise BadInput("no such file. `spotsweep init DATA` writes one.")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"is larger than the {MAX_BYTES:,} bytes that a sweep file may have.")
    tree = parse_yaml(path.read_bytes()) or {}
    if not isinstance(tree, dict):
        raise BadInput("is not a sweep file. The smallest one is `data: {source: digits}`.")
    return tree


def parse_yaml(text: bytes | str) -> Any:
    try:
        document = YAML(typ="safe", pure=True).load(text)
        return _plain(document, allowance=iter(range(MAX_VALUES)))
    except MarkedYAMLError as error:
        raise BadInput(_explain_syntax_error(error, text)) from None
    except YAMLError:
        raise BadInput("is not UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, StopIteration):
        raise BadInput(f"holds more than {MAX_VALUES:,} values, or nests them too deeply.") from None
    except ValueError as error:
        raise BadInput(f"has a value that YAML cannot read ({error}). Put it in quotes.") from None


def _explain_syntax_error(error: MarkedYAMLError, text: bytes | str) -> str:
    line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    problem = str(error.problem)
    decoded = text if isinstance(text, str) else text.decode(errors="ignore")
    if "\N{NO-BREAK SPACE}" in decoded:
        problem += ". The file has no-break spaces, as pasted text does; type plain ones"
    elif "'\\t'" in problem:
        problem = "has a tab. Use spaces"
    elif "double-quoted" in str(error.context) and "escape" in problem:
        problem = "a backslash in double quotes starts an escape. Use / in paths, or single quotes"
    elif any(word in f"{error.context} {problem}" for word in ("alias", "anchor", "tag", "cannot start any token")):
        problem += ". A value that starts with *, &, !, %, @ or ` must be put in quotes"
    elif "mapping values are not allowed" in problem:
        problem += ". Check the indentation, and put a value that has a colon in quotes"
    return f"{line}{problem}."


def _plain(node: Any, allowance: Iterator[int]) -> Any:
    """Copy a node into JSON's types, sharing nothing. It raises StopIteration once `allowance` runs out."""
    next(allowance)
    if isinstance(node, dict):
        return {str(key): _plain(value, allowance) for key, value in node.items()}
    if isinstance(node, list):
        return [_plain(value, allowance) for value in node]
    return node if isinstance(node, bool | int | float | None) else str(node)


def _assign(node: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of the node with the value set at this path of keys."""
    if not keys:
        return value
    node = node if isinstance(node, dict) else {}
    return {**node, keys[0]: _assign(node.get(keys[0]), keys[1:], value)}


def with_changes(tree: Tree, changes: Tree) -> Tree:
    """Return a sweep file in which the keys of `changes` are set. Those of a section are set one by one."""
    sections = {name: tree.get(name, {}) | keys for name, keys in changes.items() if isinstance(keys, dict)}
    return tree | changes | sections
