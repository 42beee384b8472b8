"""Recognising the task from the labels, and asking where they can be read in two ways."""

import re
from collections import Counter
from collections.abc import Collection

from spotsweep.data.listing import Listing, words
from spotsweep.data.sources.advice import alternatives, some_of
from spotsweep.data.sources.columns import LABEL, OTHER_LABEL, plain
from spotsweep.data.sources.labels.numbers import are_numbers, is_number, whole_number
from spotsweep.data.sources.labels.tag_cells import COMMON_IN_NAMES, RARE_IN_NAMES, combinations, has_lists
from spotsweep.data.sources.labels.tags import has_a_row_for_each_tag
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data, TaskName

MOST_GRADES = 12  # Up to this many numbers, such as 0, 0.33, 0.67 and 1, are the steps of a scale.
FEWEST_FOR_A_TAIL = 30
THIN_TAIL = 0.04  # The share of the images in a tenth of the range. Class ids have about a tenth there.
MEASURES = {"age", "boneage", "count", "price", "score", "weight", "height", "length", "angle", "year", "amount"}
CLASS_WORDS = {*LABEL, *OTHER_LABEL, "id", "idx", "index", "code"}
IDS_OR_THOUSANDS = re.compile(r"\d+( \d+)+|\d+(,\d+){2,}")
READINGS: dict[TaskName, str] = {
    "classification": "a class for each distinct label",
    "multilabel": "several tags for each image",
    "regression": "a number to predict",
}


def recognise_task(listing: Listing, data: Data) -> TaskName:
    if listing.has_tag_columns or data.tag_separator:
        return "multilabel"
    if listing.has_class_folders or listing.flag_columns or not data.check_labels:
        return "classification"
    counts = Counter(item.label for item in listing.items)
    if _are_measured(counts, listing.label_column, data):
        return _task_of_numbers(counts)
    has_separator = any(combinations(counts, separator) for separator in RARE_IN_NAMES)
    if has_lists(counts) or has_separator or has_a_row_for_each_tag(listing.items):
        return "multilabel"
    for separator in COMMON_IN_NAMES:
        if compound := combinations(counts, separator):
            raise _ask(f"is a label such as {compound[0]!r} several tags, or one name?", "multilabel", "classification")
    return "classification"


def _task_of_numbers(cells: Collection[str]) -> TaskName:
    numbers = list(filter(is_number, cells))
    if None not in map(whole_number, numbers):
        question = f"the labels are {len(numbers):,} whole numbers ({some_of(numbers)}). Do they measure something?"
        raise _ask(question, "regression", "classification")
    has_decimals = any("." in number for number in numbers)
    like_ids = [] if has_decimals else list(filter(IDS_OR_THOUSANDS.fullmatch, numbers))
    if compound := like_ids or combinations(cells, ","):
        raise _ask(f"is a label such as {compound[0]!r} one number, or several tags?", "regression", "multilabel")
    return "regression"


def _are_measured(counts: Counter[str], column: str, data: Data) -> bool:
    """Whether the labels are numbers that are neither grades nor class ids.

    Whole numbers are ids unless their column is named as a measure, they are scattered and rare, or they tail off.
    """
    numbers = list(filter(is_number, counts))
    if len(numbers) < 3 or not are_numbers(counts):
        return False
    many = len(numbers) > MOST_GRADES
    rare = len(numbers) > counts.total() / 2
    whole = {cell: value for cell in numbers if (value := whole_number(cell)) is not None}
    if len(whole) < len(numbers):
        return many or rare
    if many and not MEASURES.isdisjoint(words(column)):
        return True
    scattered = max(whole.values()) - min(whole.values()) >= len(whole)
    has_other_name = not (plain(column).isdecimal() or CLASS_WORDS.intersection([plain(column), *words(column)]))
    may_tail_off = has_other_name and bool(column or data.label_pattern)
    return (many and scattered and rare) or (may_tail_off and _tail_off(whole, counts))


def _tail_off(values: dict[str, int], counts: Counter[str]) -> bool:
    """Whether few images have the lowest or the highest values, as with ages and ratings."""
    low, high = min(values.values()), max(values.values())
    tenth = (high - low) / 10
    lowest = sum(counts[cell] for cell, value in values.items() if value <= low + tenth)
    highest = sum(counts[cell] for cell, value in values.items() if value >= high - tenth)
    return len(values) >= FEWEST_FOR_A_TAIL and min(lowest, highest) < THIN_TAIL * counts.total()


def _ask(question: str, *tasks: TaskName) -> BadInput:
    choices = alternatives((READINGS[task], {"task": task}) for task in tasks)
    return BadInput(f"data.source: {question}{choices}")
