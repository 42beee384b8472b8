"""Finding the point of a search space that is nearest to some settings, such as those of an earlier sweep's trial."""

import math
from dataclasses import dataclass, field
from typing import Any

from spotsweep.spec.space import Choice, Range, is_number, join


@dataclass(frozen=True)
class Pick:
    """This is an index of a choice, or a value of a range."""

    axis: Choice | Range
    value: float
    key: str | None  # The setting that it decides. None for a choice between blocks.


@dataclass
class Nearest:
    """This is a point of a space. It lacks the axes of which the settings say nothing."""

    picks: dict[str, Pick] = field(default_factory=dict)  # By the names that `space.draw` gives the axes.
    matched: set[str] = field(default_factory=set)  # The keys of the settings that the point has,
    missed: set[str] = field(default_factory=set)  # and of those that lie outside the space.


def nearest(node: Any, settings: dict[str, Any], key: str = "", name: str = "") -> Nearest:
    """Return the point of a space that is nearest to these settings, which are given by dotted key."""
    if isinstance(node, dict):
        found = Nearest()
        for child in node:
            part = nearest(node[child], settings, join(key, child), join(name, child))
            found.picks |= part.picks
            found.matched |= part.matched
            found.missed |= part.missed
        return found
    value: Any = settings.get(key)
    if isinstance(node, Range):
        if not is_number(value):
            return Nearest(missed={key})
        clipped = min(max(value, node.low), node.high)
        picks = {name: Pick(node, round(clipped) if node.kind == "int" else float(clipped), key)}
        return _compared(key, clipped == value, picks)
    if not isinstance(node, Choice):
        return _compared(key, value == node, {})
    if is_number(value) and all(map(is_number, node.options)):
        index = _nearest_number(node.options, value)
        is_within = min(node.options) <= value <= max(node.options)
        return _compared(key, is_within, {name: Pick(node, index, key)})
    return _nearest_option(node, settings, key, name)


def _compared(key: str, is_in_space: bool, picks: dict[str, Pick]) -> Nearest:
    return Nearest(picks, matched={key}) if is_in_space else Nearest(picks, missed={key})


def _nearest_number(options: tuple[float, ...], value: float) -> int:
    scale = math.log if min(*options, value) > 0 else float
    return min(range(len(options)), key=lambda index: abs(scale(options[index]) - scale(value)))


def _nearest_option(choice: Choice, settings: dict[str, Any], key: str, name: str) -> Nearest:
    """Prefer the block of the same model or optimizer, then the fewest settings missed, then the most matched."""
    options = [nearest(option, settings, key, f"{name}[{index}]") for index, option in enumerate(choice.options)]

    def distance(index: int) -> tuple[bool, int, int]:
        option = options[index]
        return join(key, "name") in option.missed, len(option.missed), -len(option.matched)

    index = min(range(len(options)), key=distance)
    best = options[index]
    if key in best.missed and not best.picks:  # No option is the setting's value, and none is nearer than another.
        return best
    is_block = isinstance(choice.options[index], dict)
    best.picks[name] = Pick(choice, index, None if is_block else key)
    return best
