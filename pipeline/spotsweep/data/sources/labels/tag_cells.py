"""The tags in a cell: a list as JSON, Python or NumPy writes it, or text with a separator."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from spotsweep.data.listing import tidy
from spotsweep.data.sources.advice import alternatives
from spotsweep.errors import BadInput

RARE_IN_NAMES = ("|", ";")
COMMON_IN_NAMES = (",", " ")
LIST = re.compile(r"""\[[^\[\]]*\]|\[\s*['"].*\]|\[[\[{].*\]|[({]['"].*[)}]""", re.DOTALL)
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
BITS = {"0": False, "0.": False, "0.0": False, "False": False, "1": True, "1.": True, "1.0": True, "True": True}


def split_cells(places: Mapping[str, str], separator: str | None) -> dict[str, list[str]]:
    """Return the tags in each cell. `places` says where each cell first occurs."""
    tags = {}
    for cell, place in places.items():
        if LIST.fullmatch(cell):
            tags[cell] = _list_members(cell, place)
        else:
            tags[cell] = _parts(cell, separator)
    if not _are_multi_hot([members for members in tags.values() if members]):
        return tags
    return {cell: [str(index) for index, bit in enumerate(bits) if BITS[bit]] for cell, bits in tags.items()}


def has_lists(cells: Collection[str]) -> bool:
    """Whether a cell lists several things, or none. A name in brackets may be a class."""
    return any(LIST.fullmatch(cell) and re.search(r"^\[\]$|,.*\w|' '|^\[[\d.]+\s+\d", cell) for cell in cells)


def find_separator(cells: Collection[str], *, expected: bool) -> str | None:
    """Return the separator of cells that are known to hold tags.

    Commas and spaces may be parts of names, unless the cells are `expected` to hold several tags each.
    """
    if has_lists(cells) or all(map(LIST.fullmatch, filter(None, cells))):
        return None
    used = [separator for separator in (*RARE_IN_NAMES, *COMMON_IN_NAMES) if any(separator in cell for cell in cells)]
    if set(RARE_IN_NAMES) <= set(used):
        choices = alternatives((f"{separator!r}", {"tag_separator": separator}) for separator in RARE_IN_NAMES)
        raise BadInput(f"data.source: the labels hold both | and ;. Which of them separates the tags?{choices}")
    for separator in used:
        if separator in RARE_IN_NAMES or combinations(cells, separator):
            return separator
        if expected and (separator == "," or _share_a_word(cells)):
            return separator
    return None


def combinations(cells: Collection[str], separator: str) -> list[str]:
    """Return the cells of several parts, if most are made of other cells, as `rust scab` is and `hot dog` is not."""
    parts_of = {cell: frozenset(_parts(cell, separator)) for cell in cells if cell}
    labels = set(parts_of.values())
    compound = [parts for parts in labels if len(parts) > 1]
    if separator in RARE_IN_NAMES:  # It is then enough that the parts recur.
        uses = Counter(part for parts in labels for part in parts)
        combined = [parts for parts in compound if any(uses[part] > 1 for part in parts)]
    elif len(set(map(len, labels))) >= 3:
        combined = [parts for parts in compound if any(parts - {part} in labels for part in parts)]
    else:
        combined = [parts for parts in compound if all(frozenset([part]) in labels for part in parts)]
    return [cell for cell, parts in parts_of.items() if len(parts) > 1] if len(combined) > len(compound) / 2 else []


def _share_a_word(cells: Collection[str]) -> bool:
    uses = Counter(word for cell in cells for word in set(cell.split()))
    return max(uses.values()) > 1


def _parts(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell] if cell else []
    parts = cell.split() if separator == " " else cell.split(separator)
    return list(filter(None, map(str.strip, parts)))


def _list_members(cell: str, place: str) -> list[str]:
    members = _parse_list(cell)
    texts = [tidy(str(member)) for member in members if isinstance(member, str | int | float)]
    has_fraction = any(isinstance(member, float) and not member.is_integer() for member in members)
    if len(texts) < len(members) or has_fraction:
        raise BadInput(f"{place}: {cell[:60]} is not a list of tags. List names, or give each image one number.")
    return list(filter(None, texts))


def _parse_list(cell: str) -> list[object]:
    with suppress(ValueError):
        return list(json.loads(cell))
    inside = cell[1:-1]
    quoted = QUOTED.findall(inside)
    if quoted and not QUOTED.sub("", inside).strip(", \n"):  # NumPy writes no commas, so Python would join its strings.
        with suppress(ValueError, SyntaxError):
            return list(map(ast.literal_eval, quoted))
    with suppress(ValueError, SyntaxError, TypeError):
        return list(ast.literal_eval(cell))
    return list(inside.split() if re.fullmatch(r"[\d.\s]+", inside) else inside.split(","))


def _are_multi_hot(lists: list[list[str]]) -> bool:
    """Whether each list has a 0 or a 1 for every tag."""
    lengths = set(map(len, lists))
    return len(lengths) == 1 and min(lengths) > 1 and all(set(members) <= BITS.keys() for members in lists)
