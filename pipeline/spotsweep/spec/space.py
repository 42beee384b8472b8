"""The search-space syntax. A space is a tree of dicts whose leaves are values, choices and ranges."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from spotsweep.errors import BadInput

KINDS = ("choice", "uniform", "log", "int")
MAX_STEPS = 1_000


@dataclass(frozen=True)
class Choice:
    """This axis takes one of its options, each of which may be a space. A range with steps is an ordered choice."""

    options: tuple[Any, ...]
    ordered: bool = False


@dataclass(frozen=True)
class Range:
    """This axis takes any number from `low` to `high`. Its kind is `uniform`, `log` or `int`."""

    low: float
    high: float
    kind: str


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def parse(node: Any, path: str = "") -> Any:
    """Return the tree with each `{choice: ...}`, `{uniform: ...}`, `{log: ...}` and `{int: ...}` made an axis."""
    if not isinstance(node, dict):
        return node
    kind = next((kind for kind in KINDS if kind in node), None)
    if kind is None:
        return {key: parse(value, join(path, key)) for key, value in node.items()}
    allowed = {kind} if kind == "choice" else {kind, "steps"}
    if extra := node.keys() - allowed:
        raise BadInput(f"{path}: {min(extra)} cannot stand beside {kind}. Remove it, or move it into each option.")
    if kind == "choice":
        return _choice(node[kind], path)
    axis = _range(kind, node[kind], path)
    steps = node.get("steps")
    return axis if steps is None else _in_steps(axis, steps, path)


def _choice(options: Any, path: str) -> Choice:
    if not isinstance(options, list) or not options:
        raise BadInput(f"{path}: choice needs a list of options, as in {{choice: [a, b]}}.")
    if len(options) > MAX_STEPS:
        raise BadInput(f"{path}: a choice has at most {MAX_STEPS:,} options. Use a range.")
    for index, option in enumerate(options):
        if option in options[:index]:
            raise BadInput(f"{path}: {option!r} is listed twice. List each option once; decimals take a point.")
    return Choice(tuple(parse(option, path) for option in options))


def _range(kind: str, ends: Any, path: str) -> Range:
    types = (int,) if kind == "int" else (int, float)
    is_pair = isinstance(ends, list) and len(ends) == 2
    if not (is_pair and all(type(end) in types and math.isfinite(end) for end in ends)):
        numbers = "whole numbers" if kind == "int" else "numbers"
        raise BadInput(f"{path}: {kind} needs two {numbers}, as in {{{kind}: [1, 8]}}, not {ends!r}.")
    low, high = ends
    if low >= high:
        raise BadInput(f"{path}: the range {ends} is empty. Put the lower end first.")
    if kind == "log" and low <= 0:
        raise BadInput(f"{path}: a log range must start above 0, not at {low}. Start at 1e-6, say, or use uniform.")
    return Range(low, high, kind)


def _in_steps(axis: Range, steps: Any, path: str) -> Choice:
    """Turn a range into a choice of values that are evenly spaced on its scale."""
    if type(steps) is not int or not 2 <= steps <= MAX_STEPS:
        raise BadInput(f"{path}: steps must be a whole number from 2 to {MAX_STEPS:,}, not {steps!r}.")
    shares = [step / (steps - 1) for step in range(steps)]
    if axis.kind == "log":
        values = [axis.low * (axis.high / axis.low) ** share for share in shares]
    else:
        values = [axis.low + (axis.high - axis.low) * share for share in shares]
    rounded = [round(value) if axis.kind == "int" else float(f"{value:.10g}") for value in values]
    return Choice(tuple(dict.fromkeys(rounded)), ordered=True)


def axes(node: Any, path: str = "") -> Iterator[tuple[str, Choice | Range]]:
    """Yield every axis with its dotted key, including the axes inside options."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from axes(value, join(path, key))
    elif isinstance(node, Range):
        yield path, node
    elif isinstance(node, Choice):
        yield path, node
        for option in node.options:
            yield from axes(option, path)


def size(node: Any) -> float:
    """Return the number of points, which is infinite when a range of floats has no steps."""
    match node:
        case dict():
            return math.prod(map(size, node.values()))
        case Choice():
            return sum(map(size, node.options))
        case Range():
            return node.high - node.low + 1 if node.kind == "int" else math.inf
    return 1


def nth(node: Any, index: int) -> Any:
    """Return the point with this index in a finite space."""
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
    """Sample a point.

    `choose` gives an index for a choice and a value for a range. It gets each axis under a name unique to its branch.
    """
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
    """Return the finite space of every option and both ends of every range."""
    match node:
        case dict():
            return {key: corners(value) for key, value in node.items()}
        case Choice(ordered=False):
            return Choice(tuple(map(corners, node.options)))
        case Range(kind="int"):
            return Choice((node.low, node.high))
        case Range():
            return Choice(_ends_and_middle(node))
    return node


def _ends_and_middle(axis: Range) -> tuple[float, ...]:
    # A range of floats with whole ends must not pass for a range of whole numbers.
    return axis.low, axis.high, axis.low + (axis.high - axis.low) / math.pi


def split(node: Any, keys: list[str]) -> dict[Any, Any]:
    """Return the subspace for each value of the key whose path is `keys`.

    The result is empty unless every point has the key, with finitely many values.
    """
    match node:
        case Choice():
            parts = [split(option, keys) for option in node.options]
            if not all(parts):
                return {}
            values = dict.fromkeys(chain.from_iterable(parts))
            return {value: Choice(tuple(part[value] for part in parts if value in part)) for value in values}
        case dict() if keys and keys[0] in node:
            return {value: {**node, keys[0]: part} for value, part in split(node[keys[0]], keys[1:]).items()}
        case dict() | list() | Range():
            return {}
    return {} if keys else {node: node}


def flatten(tree: Any, path: str = "") -> dict[str, Any]:
    """Return the leaves of a tree of dicts, by their dotted keys."""
    if not isinstance(tree, dict):
        return {path: tree}
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        leaves |= flatten(value, join(path, key))
    return leaves


def is_number(value: object) -> bool:
    return type(value) in (int, float)  # `isinstance` would count a bool.


def is_under(key: str, *parents: str) -> bool:
    """Return whether a dotted key is one of the parents, or lies inside one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)
