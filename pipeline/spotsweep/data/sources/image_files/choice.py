"""The one decision about where the labels come from.

A setting decides, if there is one. Otherwise the candidates are gathered from the tables, the folders and the file
names. If they agree, the first is used. If not, the refusal gives the line that selects each.
"""

from functools import cached_property

from spotsweep.data.listing import held_out_split, tidy
from spotsweep.data.sources.advice import alternatives, how_to_set, some_of
from spotsweep.data.sources.columns import no_such_column
from spotsweep.data.sources.files import SourceFiles, folder_of
from spotsweep.data.sources.image_files.candidate import Candidate, agree
from spotsweep.data.sources.image_files.file_names import from_file_names, plausible_patterns, possible_patterns
from spotsweep.data.sources.image_files.folders import are_numbered, are_storage, from_folders
from spotsweep.data.sources.image_files.tables import from_tables, names_of, settings_for
from spotsweep.data.sources.tables import search
from spotsweep.data.sources.tables.finder import Finder
from spotsweep.data.sources.tables.table import Table
from spotsweep.data.sources.unsupported import unread_label_files
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

MOST_CORRECTED = 0.1  # A table that differs from the class folders on more than this share contradicts them.


class LabelChoice:
    """Decides where a source's labels come from, and keeps the tables that it found on the way."""

    def __init__(self, files: SourceFiles, data: Data) -> None:
        self._files = files
        self._data = data
        self._finder = Finder(files)
        self._notes: list[str] = []
        self._folders: Candidate | None = None  # None unless they give several classes.
        self._folders_refusal: BadInput | None = None  # It matters only if nothing else gives the labels.
        self.tables: list[Table] = []  # All that name the images. Any of them may give the groups.

    def decide(self) -> Candidate | None:
        """Return None if nothing labels the images."""
        if self._files.table:
            _refuse_second_origin(self._data)
            self.tables = search.named_tables(self._finder, self._data)
            return from_tables(self.tables, self._files, folders=None)
        self._read_folders()
        chosen = self._as_set() if self._data.labels or self._data.label_pattern else self._as_found()
        if chosen:
            chosen.notes += self._notes
        return chosen

    def _read_folders(self) -> None:
        try:
            folders = from_folders(self._files)
        except BadInput as refusal:
            self._folders_refusal = refusal
        else:
            self._folders = folders if len(folders.classes) > 1 else None

    def _as_set(self) -> Candidate:
        self.tables = search.find_tables(self._finder, self._data, self._notes, strict=False)
        if self._data.label_pattern:
            return from_file_names(self._files, self._data.label_pattern)
        if self._data.labels == "folders":
            return self._folders or from_folders(self._files)
        named = search.named_tables(self._finder, self._data)
        self.tables += named
        return from_tables(named, self._files, self._folders)

    def _as_found(self) -> Candidate | None:
        try:
            self.tables = search.find_tables(self._finder, self._data, self._notes, strict=True)
            candidates = self._gather()
        except BadInput as error:
            raise BadInput(f"{error}{_choices([] if self._wants_table else self._without_tables)}") from None
        if not candidates and self._folders_refusal:
            raise self._folders_refusal
        if not all(self._can_stand_for(candidates[0], other) for other in candidates[1:]):
            raise BadInput(
                f"data.source: the labels could come from several places, which differ.{_choices(candidates)}"
            )
        return candidates[0] if candidates else None

    def _can_stand_for(self, first: Candidate, other: Candidate) -> bool:
        """A table of a few hard cases agrees with the folders, and must still not replace them."""
        covered = len(first.labels.keys() & other.labels.keys())
        if other is self._folders and covered < len(other.labels) / 2:
            return False
        return agree(first.labels, other.labels)

    def _gather(self) -> list[Candidate]:
        """Return the plausible candidates, with the one to use first."""
        tables = [table for table in self.tables if not self._adds_nothing(table)]
        if declaring := [table for table in tables if table.declares_labels and not _one_hot_by_chance(table, tables)]:
            return self._gather_with_declared_labels(declaring)
        if self._data.label_column:
            raise self._missing_column("label_column", self._data.label_column)
        if self._data.image_column and not self.tables:
            raise self._missing_column("image_column", self._data.image_column)
        return self._gather_without_declared_labels(tables)

    def _gather_with_declared_labels(self, tables: list[Table]) -> list[Candidate]:
        """Once a header points at the labels, the tables with no such header and the file names are out."""
        for table in self.tables:
            if table.split == "test" and not table.declares_labels:
                self._notes.append(f"{tidy(table.name)} has no labels, and was left out.")
        candidates = self._from_sets_of(tables)
        if self._folders and not self._wants_table and self._may_be_classes(self._folders, candidates[0]):
            candidates.append(self._folders)
        return candidates

    def _gather_without_declared_labels(self, tables: list[Table]) -> list[Candidate]:
        """A table counts if it has classes that neither the folders nor the file names account for."""
        others = self._without_tables
        is_storage = bool(self._folders and are_storage(self._folders.classes))
        if is_storage:  # A column that repeats such folders shows nothing.
            tables = [table for table in tables if table.unexplained]
        elif others:
            self._notes += _note_on_unused_splits(tables, others[0])
            tables = [table for table in tables if table.class_columns and not _restating_column(table, others[0])]
        for table in tables:
            if table.labels is None and table.split != "test" and len(table.columns) > 1:
                raise table.unclear_labels()
        labelled = [table for table in tables if table.labels is not None and not _has_only_features(table, tables)]
        candidates = self._from_sets_of(labelled)
        if is_storage and candidates:
            others = [other for other in others if other is not self._folders]
        elif is_storage and (unread := unread_label_files(self._files)):
            raise BadInput(f"data.source: its folders are not named like classes. The search for labels {unread}")
        return candidates + others

    def _from_sets_of(self, tables: list[Table]) -> list[Candidate]:
        return [from_tables(members, self._files, self._folders) for members in search.sets_of(tables)]

    @property
    def _wants_table(self) -> bool:
        return bool(self._data.label_column or self._data.image_column)

    @cached_property
    def _without_tables(self) -> list[Candidate]:
        """The candidates that need no table. File names count only where no folders are named like classes."""
        if self._folders_refusal:
            return []
        if self._folders and not are_storage(self._folders.classes):
            return [self._folders]
        return plausible_patterns(self._files) or ([self._folders] if self._folders else [])

    def _adds_nothing(self, table: Table) -> bool:
        """Whether a table only describes one class folder, or gives every test image the same placeholder."""
        is_constant = table.labels is not None and len(set(table.labels)) == 1
        if self._folders and self._folders.classes.intersection(folder_of(table.name).split("/")):
            return is_constant or not (table.labels or are_storage(self._folders.classes))
        if not is_constant:
            return False
        folders = {folder_of(image) for image in table.images if image}
        return table.split == "test" or all(held_out_split(folder) == "test" for folder in folders)

    def _may_be_classes(self, folders: Candidate, tables: Candidate) -> bool:
        """Whether the folders are plausible classes, although tables declare labels."""
        if all(image.split in ("val", "test") for image in folders.images):
            return False
        if tables.classes <= folders.classes:
            return not self._corrects_a_few(folders, tables)
        used = {folders.labels[name] for name in tables.labels if name in folders.labels}
        groups: set[str] = set()
        for table in self.tables:
            groups.update(*(table.columns[name] for name in table.group_columns))
        only_hold_files = len(used) == 1 or are_numbered(used) or are_storage(used) or used <= groups
        return not (used and only_hold_files)

    def _corrects_a_few(self, folders: Candidate, tables: Candidate) -> bool:
        changed = [name for name, label in tables.labels.items() if folders.labels.get(name, label) != label]
        if not 0 < len(changed) <= MOST_CORRECTED * len(tables.labels):
            return False
        self._notes.append(f"Images whose label is not their folder's: {len(changed):,}, such as {tidy(changed[0])}.")
        return True

    def _missing_column(self, key: str, name: str | list[str]) -> BadInput:
        if not self.tables:
            return BadInput(f"data.{key}: no table in data.source names the images and has a column {name}. Remove it.")
        header = [column for table in self.tables for column in table.columns]
        return no_such_column(key, name, names_of(self.tables), header)


def _choices(candidates: list[Candidate]) -> str:
    return alternatives((candidate.describe(), candidate.settings) for candidate in candidates)


def _one_hot_by_chance(table: Table, tables: list[Table]) -> bool:
    """Whether a larger table has the same 0/1 columns, and is not one-hot."""
    larger = [other for other in tables if len(other.lines) >= len(table.lines) and other.split != "test"]
    return bool(table.flag_columns) and any(
        table.flag_columns.keys() <= other.columns.keys() and not other.declares_labels for other in larger
    )


def _has_only_features(table: Table, tables: list[Table]) -> bool:
    """Whether a test table has another table's columns, but for the one that holds the labels."""
    return table.split == "test" and any(
        other.label_column and table.unexplained.keys() <= other.columns.keys() - {other.label_column}
        for other in tables
    )


def _restating_column(table: Table, candidate: Candidate) -> str | None:
    """Return a column that gives the same classes as the candidate does."""
    for name in table.class_columns:
        values = table.by_image(table.columns[name])
        if not candidate.labels.keys().isdisjoint(values) and agree(values, candidate.labels):
            return name
    return None


def _note_on_unused_splits(tables: list[Table], chosen: Candidate) -> list[str]:
    """List of splits beside class folders are offered and not imposed, so that a source's splits never change."""
    lists = [table for table in tables if table.split or table.split_column]
    has_splits = len({table.split for table in lists}) > 1 or any(table.split_column for table in lists)
    if not has_splits or any(image.split for image in chosen.images):
        return []
    settings = settings_for(lists)
    if column := _restating_column(lists[0], chosen):
        settings["label_column"] = column
    elif lists[0].unexplained:
        return []
    return [f"The splits in {names_of(lists)} are not used. To use them, {how_to_set(settings)}."]


def no_labels(files: SourceFiles) -> BadInput:
    """Return the refusal for images that nothing labels."""
    problem = (
        f"data.source: found no labels for its {len(files.images):,} images, such as {tidy(files.images[0])}. "
        "Put them in a folder for each class, add a labels CSV, or set data.label_pattern."
    )
    if tables := search.table_names(files):
        problem += f" No column of labels was found in {tidy(some_of(tables))}."
    if unread := unread_label_files(files):
        problem += f" The search for labels {unread}"
    return BadInput(problem + _choices(possible_patterns(files)))


def _refuse_second_origin(data: Data) -> None:
    if data.labels or data.label_pattern:
        key = "labels" if data.labels else "label_pattern"
        raise BadInput(f"data.{key}: data.source is already a labels file. Remove the key, or name the images' folder.")
