"""Recognising labels that are not classes: numbers, lists of tags, and one class spelt in two ways."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal

from spotsweep.data.listing import Item, Listing, words
from spotsweep.data.sources.advice import how_to_set, some_of
from spotsweep.errors import BadInput

Task = Literal["classification", "regression", "multilabel"]

MOST_GRADES = 12  # Up to this many numbers, such as 0, 0.33, 0.67 and 1, are the steps of a scale.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"([-+]?\d+)([.,]0*)?")
MISSING = {"na", "n/a", "nan", "null", "none", "?", "-"}
MEASURES = {"age", "boneage", "count", "price", "score", "weight", "height", "length", "angle", "year", "amount"}
LIST = re.compile(r"\[.*,.*\]")
OVERRIDE = how_to_set({"check_labels": False})


def check_labels(listing: Listing) -> None:
    task = "classification" if listing.settings.get("labels") == "folders" else recognise_task(listing)
    if task == "regression":
        labels = list(dict.fromkeys(item.label for item in listing.items))
        raise BadInput(
            f"data.source: the labels are numbers ({len(labels):,} values, such as {some_of(labels)}). Predicting a "
            "number is regression, which spotsweep does not do. Bin them into classes, or name a column of classes "
            f"as data.label_column. If each value really is a class, {OVERRIDE}"
        )
    if task == "multilabel":
        raise BadInput(
            f"data.source: the labels are lists of tags ({_example_of_tags(listing.items)}). That is multi-label "
            "classification, which spotsweep does not do. Give each image one label, or name a true/false column "
            f"for one tag as data.label_column. If each value really is a class, {OVERRIDE}"
        )
    _refuse_two_spellings(listing)


def recognise_task(listing: Listing) -> Task:
    counts = Counter(item.label for item in listing.items)
    if _are_numbers(counts, listing.label_column):
        return "regression"
    if _lists_of_tags(counts) or _tags_in_rows(listing.items):
        return "multilabel"
    return "classification"


def _are_numbers(counts: Counter[str], column: str) -> bool:
    """Whole numbers are class ids, unless their column is named as a measure, or they are scattered and rare."""
    values = [label for label in counts if label.lower() not in MISSING]
    if len(values) < 3 or not all(map(NUMBER.fullmatch, values)):
        return False
    many = len(values) > MOST_GRADES
    rare = len(values) > counts.total() / 2
    whole = [int(match[1]) for match in map(WHOLE_NUMBER.fullmatch, values) if match]
    if len(whole) < len(values):
        return many or rare
    scattered = max(whole) - min(whole) >= len(whole)
    return many and (bool(MEASURES.intersection(words(column))) or (scattered and rare))


def _lists_of_tags(labels: Collection[str]) -> list[str]:
    """Return the labels that list several tags, or none if the labels are merely names of several words."""
    if lists := list(filter(LIST.fullmatch, labels)):
        return lists
    for separator in "|;, ":
        tags = {label: frozenset(filter(None, map(str.strip, label.split(separator)))) for label in labels}
        compound = [label for label in labels if len(tags[label]) > 1]
        if compound and _are_combinations(set(tags.values()), separator):
            return compound
    return []


def _are_combinations(labels: set[frozenset[str]], separator: str) -> bool:
    """Whether most labels of several parts are made of other labels, as `rust scab` is and `hot dog` is not."""
    compound = [parts for parts in labels if len(parts) > 1]
    if separator in "|;":  # Names rarely hold these, so it is enough that the parts recur.
        uses = Counter(part for parts in labels for part in parts)
        combined = [parts for parts in compound if any(uses[part] > 1 for part in parts)]
    elif len(set(map(len, labels))) >= 3:
        combined = [parts for parts in compound if any(parts - {part} in labels for part in parts)]
    else:
        combined = [parts for parts in compound if all(frozenset([part]) in labels for part in parts)]
    return len(combined) > len(compound) / 2


def _tags_in_rows(items: list[Item]) -> dict[str, set[str]]:
    """Return the labels of each image that has several, or none if they are few enough to be mistakes."""
    rows = Counter(item.name for item in items)
    labels = defaultdict(set)
    for item in items:
        if rows[item.name] > 1:
            labels[item.name].add(item.label)
    several = {name: tags for name, tags in labels.items() if len(tags) > 1}
    return several if len(several) > max(2, len(rows) / 50) else {}


def _example_of_tags(items: list[Item]) -> str:
    if several := _tags_in_rows(items):
        name, tags = next(iter(several.items()))
        return f"{len(several):,} images have several rows, as {name} has for {' and '.join(sorted(tags))}"
    labels = dict.fromkeys(item.label for item in items)
    return f"such as {_lists_of_tags(labels)[0]!r}"


def _refuse_two_spellings(listing: Listing) -> None:
    examples = {item.label: item.name for item in reversed(listing.items)}
    labels = list(dict.fromkeys(item.label for item in listing.items))
    letters_in_both_cases = [
        label for label in labels if len(label) == 1 and label.islower() and label.upper() in examples
    ]
    is_alphabet = len(letters_in_both_cases) > 1
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(label if is_alphabet and len(label) == 1 else _normalised(label), label)
        if first != label:
            here = listing.first_seen.get(label, f"data.source: {examples[label]}")
            there = listing.first_seen.get(first, examples[first])
            raise BadInput(
                f"{here}: is {label!r} the class {first!r} of {there}? Spell each class one way. "
                f"If they really are two classes, {OVERRIDE}"
            )


def _normalised(label: str) -> str:
    """Return what `Sea lion`, `sea_lion` and `sea lion.`, or `1` and `1.0`, have in common."""
    spaced = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", label.casefold())
    trimmed = spaced.rstrip(".,;: ") or spaced
    return re.sub(r"^(\d+)[.,]0+$", r"\1", trimmed)
