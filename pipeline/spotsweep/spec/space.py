"""The search-space syntax. A space is a tree of dicts whose leaves are values, choices and ranges."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spotsweep.errors import BadInput

KINDS = ("choice", "uniform", "log", "int")
MAX_STEPS = 1_000


@dataclass(frozen=True)
class Choice:
    options: tuple[Any, ...]
    ordered: bool = False


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    kind: str


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def parse(node: Any, path: str = "") -> Any:
    """The tree with each `{choice: ...}`, `{uniform: ...}`, `{log: ...}` and `{int: ...}` made an axis."""
    if not isinstance(node, dict):
        return node
    kind = next((kind for kind in KINDS if kind in node), None)
    if kind is None:
        return {key: parse(value, join(path, key)) for key, value in node.items()}
    if extra := node.keys() - ({kind} if kind == "choice" else {kind, "steps"}):
        raise BadInput(f"{path}: {min(extra)} cannot stand beside {kind}. Remove it, or move it into each option.")
    return _choice(node[kind], path) if kind == "choice" else _range(kind, node[kind], node.get("steps"), path)


def _choice(options: Any, path: str) -> Choice:
    if not isinstance(options, list) or not options:
        raise BadInput(f"{path}: choice needs a list of options, as in {{choice: [a, b]}}.")
    if len(options) > MAX_STEPS:
        raise BadInput(f"{path}: a choice has at most {MAX_STEPS:,} options. Use a range.")
    for index, option in enumerate(options):
        if option in options[:index]:
            raise BadInput(f"{path}: {option!r} is listed twice. List each option once; decimals take a point.")
    return Choice(tuple(parse(option, path) for option in options))


def _range(kind: str, ends: Any, steps: Any, path: str) -> Choice | Range:
    types, numbers = ((int,), "whole numbers") if kind == "int" else ((int, float), "numbers")
    if not (isinstance(ends, list) and len(ends) == 2 and all(type(e) in types and math.isfinite(e) for e in ends)):
        raise BadInput(f"{path}: {kind} needs two {numbers}, as in {{{kind}: [1, 8]}}, not {ends!r}.")
    low, high = ends
    if low >= high:
        raise BadInput(f"{path}: the range {ends} is empty. Put the lower end first.")
    if kind == "log" and low <= 0:
        raise BadInput(f"{path}: a log range must start above 0, not at {low}. Start at 1e-6, say, or use uniform.")
    if steps is None:
        return Range(low, high, kind)
    if type(steps) is not int or not 2 <= steps <= MAX_STEPS:
        raise BadInput(f"{path}: steps must be a whole number from 2 to {MAX_STEPS:,}, not {steps!r}.")
    shares = [step / (steps - 1) for step in range(steps)]
    values = [low * (high / low) ** share if kind == "log" else low + (high - low) * share for share in shares]
    tidy = [round(value) if kind == "int" else float(f"{value:.10g}") for value in values]
    return Choice(tuple(dict.fromkeys(tidy)), ordered=True)


def axes(node: Any, path: str = "") -> Iterator[tuple[str, Choice | Range]]:
    """Every axis with its dotted key, those inside options included."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from axes(value, join(path, key))
    elif isinstance(node, Choice | Range):
        yield path, node
        for option in node.options if isinstance(node, Choice) else ():
            yield from axes(option, path)


def size(node: Any) -> float:
    """The number of points, which is infinite when a range has no steps."""
    match node:
        case dict():
            return math.prod(map(size, node.values()))
        case Choice():
            return sum(map(size, node.options))
        case Range():
            return node.high - node.low + 1 if node.kind == "int" else math.inf
    return 1


def nth(node: Any, index: int) -> Any:
    """A point of a finite space."""
    match node:
        case dict():
            point = {}
            for key in sorted(node):
                index, rest = divmod(index, int(size(node[key])))
                point[key] = nth(node[key], rest)
            return point
        case Choice():
            for option in node.options:
                if index < size(option):
                    return nth(option, index)
                index -= int(size(option))
        case Range():
            return node.low + index
    return node


def draw(node: Any, choose: Callable[[str, Choice | Range], float], name: str = "") -> Any:
    """A point. `choose` gives an index for a choice and a value for a range, under a name unique to its branch."""
    match node:
        case dict():
            return {key: draw(node[key], choose, join(name, key)) for key in sorted(node)}
        case Choice():
            index = int(choose(name, node))
            return draw(node.options[index], choose, f"{name}[{index}]")
        case Range():
            return choose(name, node)
    return node


def corners(node: Any) -> Any:
    """The finite space of every option and both ends of every range."""
    match node:
        case dict():
            return {key: corners(value) for key, value in node.items()}
        case Choice(ordered=False):
            return Choice(tuple(map(corners, node.options)))
        case Range():
            return Choice((node.low, node.high) if node.kind == "int" else _ends_and_middle(node))
    return node


def _ends_and_middle(axis: Range) -> tuple[float, ...]:
    # A range of floats with whole ends must not pass for a range of whole numbers.
    return axis.low, axis.high, axis.low + (axis.high - axis.low) / math.pi


def split(node: Any, keys: list[str]) -> dict[Any, Any]:
    """The subspace for each value of one key. Empty unless every point has the key, with finitely many values."""
    match node:
        case Choice():
            parts = [split(option, keys) for option in node.options]
            values = dict.fromkeys(value for part in parts for value in part) if all(parts) else {}
            return {value: Choice(tuple(part[value] for part in parts if value in part)) for value in values}
        case dict() if keys and keys[0] in node:
            return {value: {**node, keys[0]: part} for value, part in split(node[keys[0]], keys[1:]).items()}
        case dict() | list() | Range():
            return {}
    return {} if keys else {node: node}


def flatten(tree: Any, path: str = "") -> dict[str, Any]:
    """Dotted keys to the values that are not dicts."""
    if not isinstance(tree, dict):
        return {path: tree}
    return {name: leaf for key, value in tree.items() for name, leaf in flatten(value, join(path, key)).items()}


def is_under(key: str, *parents: str) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)
