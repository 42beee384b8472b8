"""The one decision about where the labels come from.

A setting decides, if there is one. Otherwise the candidates are gathered from the tables, the folders and the file
names. If they agree, the first is used. If not, the refusal gives the line that selects each.
"""

from contextlib import suppress
from functools import cached_property

from spotsweep.data.listing import split_named, tidy
from spotsweep.data.sources.advice import alternatives, how_to_set
from spotsweep.data.sources.columns import no_such_column
from spotsweep.data.sources.files import SourceFiles, folder_of, stem_of
from spotsweep.data.sources.image_files import table_search
from spotsweep.data.sources.image_files.candidate import Candidate, agree, split_of_folder
from spotsweep.data.sources.image_files.file_names import from_file_names, plausible_patterns, possible_patterns
from spotsweep.data.sources.image_files.finder import Finder
from spotsweep.data.sources.image_files.folders import are_numbered, are_storage, from_folders
from spotsweep.data.sources.image_files.from_tables import from_tables, names_of, settings_for, unclear_labels
from spotsweep.data.sources.image_files.tables import Table, open_table
from spotsweep.data.sources.unsupported import unread_label_files
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data

MOST_CORRECTED = 0.1  # A table that differs from the class folders on more than this share contradicts them.


class LabelChoice:
    def __init__(self, files: SourceFiles, data: Data) -> None:
        self._files = files
        self._data = data
        self._finder = Finder(files)
        self._notes: list[str] = []
        self.tables: list[Table] = []  # All that name the images. Any of them may give the groups.

    def decide(self) -> Candidate | None:
        """Returns None if nothing labels the images."""
        chosen = self._from_settings() or self._from_evidence()
        if chosen:
            chosen.notes += self._notes
        return chosen

    def _from_settings(self) -> Candidate | None:
        files, data = self._files, self._data
        if files.table:
            _refuse_second_origin(data)
            self.tables = table_search.named_tables(self._finder, data)
            return from_tables(self.tables, files, None)
        if not (data.labels or data.label_pattern):
            return None
        self.tables = self._find_tables(strict=False)
        if data.label_pattern:
            return from_file_names(files, data.label_pattern)
        if data.labels == "folders":
            return from_folders(files)
        named = table_search.named_tables(self._finder, data)
        self.tables += named
        return from_tables(named, files, self._folders)

    def _from_evidence(self) -> Candidate | None:
        try:
            self.tables = self._find_tables(strict=True)
            candidates = self._gather()
        except BadInput as error:
            others = [] if self._wants_table else self._implicit
            choices = alternatives((other.describe(), other.settings) for other in others)
            raise BadInput(f"{error}{choices}") from None
        if not candidates:
            return None
        rivals = [other for other in candidates[1:] if not agree(candidates[0].labels, other.labels)]
        if rivals or (self._folders in candidates[1:] and self._leaves_out_most(candidates[0])):
            choices = alternatives((candidate.describe(), candidate.settings) for candidate in candidates[:6])
            raise BadInput(f"data.source: the labels could come from several places, which differ.{choices}")
        return candidates[0]

    def _gather(self) -> list[Candidate]:
        """Returns the plausible candidates, with the one to use first."""
        useful = [table for table in self.tables if not self._adds_nothing(table)]
        if declared := [table for table in useful if table.declares_labels]:
            candidates = self._combine(declared)
            self._note_unlabelled_tests()
            return candidates + ([self._folders] if self._folders and self._folders_compete(candidates[0]) else [])
        if self._data.label_column:
            raise self._missing_column("label_column", self._data.label_column)
        if self._data.image_column and not self.tables:
            raise self._missing_column("image_column", self._data.image_column)
        return self._gather_undeclared(useful)

    def _gather_undeclared(self, tables: list[Table]) -> list[Candidate]:
        """With no header to point at the labels, a table counts if it has classes that nothing else accounts for."""
        implicit = self._implicit
        if implicit:
            self._note_unused_splits(tables)
            tables = [table for table in tables if table.class_columns and not self._restating_column(table)]
        for table in tables:
            if table.unexplained and not table.label_column and not (table.split == "test" and len(tables) > 1):
                raise unclear_labels(table)
        candidates = self._combine([table for table in tables if table.label_column])
        if self._folders and are_storage(self._folders.classes):
            if candidates:
                return candidates + [other for other in implicit if other is not self._folders]
            if unread := unread_label_files(self._files):
                raise BadInput(f"data.source: its folders are not named as classes. It {unread}")
        return candidates + implicit

    @property
    def _wants_table(self) -> bool:
        return bool(self._data.label_column or self._data.image_column)

    @cached_property
    def _folders(self) -> Candidate | None:
        """The class folders, if they can be read and there are several."""
        with suppress(BadInput):  # It is raised again if nothing else labels the images.
            folders = from_folders(self._files)
            return folders if len(folders.classes) > 1 else None
        return None

    @cached_property
    def _implicit(self) -> list[Candidate]:
        """The candidates that need no table. File names count only where no folders are named as classes."""
        if self._folders and not are_storage(self._folders.classes):
            return [self._folders]
        if not self._folders:
            from_folders(self._files)
        return plausible_patterns(self._files) or ([self._folders] if self._folders else [])

    def _find_tables(self, *, strict: bool) -> list[Table]:
        """Unless `strict`, a table that cannot be read is passed over, since the labels come from elsewhere."""
        tables = []
        for name in table_search.table_names(self._files):
            if table_search.is_model_output(name):
                self._notes.append(f"{tidy(name)} is a submission or a model's output, and was not used.")
                continue
            try:
                table = open_table(name, self._finder, self._data, required=False)
            except BadInput:
                if strict:
                    raise
                continue
            if table and not table_search.holds_model_output(table):
                tables.append(table)
        return tables

    def _adds_nothing(self, table: Table) -> bool:
        """Whether a table only describes one class folder, or gives every test image the same placeholder."""
        is_constant = table.labels is not None and len(set(table.labels)) == 1
        if self._folders and set(folder_of(table.name).split("/")) & self._folders.classes:
            return is_constant or not (table.declares_labels or are_storage(self._folders.classes))
        if is_constant:
            folders = {folder_of(image) for image in table.images if image}
            return table.split == "test" or all(split_of_folder(folder) == "test" for folder in folders)
        return False

    def _combine(self, tables: list[Table]) -> list[Candidate]:
        """Returns a candidate for each set of tables that complete each other, the likeliest first."""
        sets: list[list[Table]] = []
        for table in tables:
            home = next((members for members in sets if all(_complete(table, other) for other in members)), None)
            if home is None:
                sets.append([table])
            else:
                home.append(table)
        return [from_tables(members, self._files, self._folders) for members in sorted(sets, key=_rank, reverse=True)]

    def _folders_compete(self, chosen: Candidate) -> bool:
        """Whether the folders may be the classes, although a table declares labels."""
        folders = self._folders
        if not folders or self._wants_table:
            return False
        if chosen.classes <= folders.classes:
            return not self._corrects_folders(chosen, folders)
        groups = {group for table in self.tables for name in table.group_columns for group in table.columns[name]}
        return not (are_numbered(folders.classes) or are_storage(folders.classes) or folders.classes <= groups)

    def _corrects_folders(self, chosen: Candidate, folders: Candidate) -> bool:
        changed = [name for name, label in chosen.labels.items() if folders.labels.get(name, label) != label]
        if not 0 < len(changed) <= MOST_CORRECTED * len(chosen.labels):
            return False
        self._notes.append(f"Images whose label is not their folder's: {len(changed):,}, such as {tidy(changed[0])}.")
        return True

    def _leaves_out_most(self, chosen: Candidate) -> bool:
        return bool(self._folders and len(chosen.labels) < len(self._folders.labels) / 2)

    def _restating_column(self, table: Table) -> str | None:
        """Returns a column that gives the same classes as the folders or the file names do."""
        labels = self._implicit[0].labels
        for name in table.class_columns:
            values = table.by_image(table.columns[name])
            if not labels.keys().isdisjoint(values) and agree(values, labels):
                return name
        return None

    def _note_unlabelled_tests(self) -> None:
        for table in self.tables:
            if table.split == "test" and not table.declares_labels:
                self._notes.append(f"{tidy(table.name)} has no labels, and was left out.")

    def _note_unused_splits(self, tables: list[Table]) -> None:
        lists = [table for table in tables if table.split or table.split_column]
        has_splits = len({table.split for table in lists}) > 1 or any(table.split_column for table in lists)
        if not has_splits or any(image.split for image in self._implicit[0].images):
            return
        settings = settings_for(lists)
        if column := self._restating_column(lists[0]):
            settings["label_column"] = column
        elif lists[0].unexplained:
            return
        self._notes.append(f"The splits in {names_of(lists)} are not used. To use them, {how_to_set(settings)}.")

    def _missing_column(self, key: str, name: str) -> BadInput:
        if not self.tables:
            return BadInput(f"data.{key}: no table in data.source names the images and has a column {name}. Remove it.")
        header = [column for table in self.tables for column in table.columns]
        return no_such_column(key, name, names_of(self.tables), header)


def no_labels(files: SourceFiles) -> BadInput:
    """Returns the refusal for images that nothing labels."""
    problem = (
        f"data.source: found no labels for its {len(files.images):,} images, such as {tidy(files.images[0])}. "
        "Put them in a folder for each class, add a labels CSV, or set data.label_pattern."
    )
    if unread := unread_label_files(files):
        problem += f" It {unread}"
    return BadInput(problem + alternatives((found.describe(), found.settings) for found in possible_patterns(files)))


def _refuse_second_origin(data: Data) -> None:
    if data.labels or data.label_pattern:
        key = "labels" if data.labels else "label_pattern"
        raise BadInput(f"data.{key}: data.source is already a labels file. Remove the key, or name the images' folder.")


def _complete(table: Table, other: Table) -> bool:
    """Whether two tables are parts of one labelling: they are different splits, or they name different images."""
    if bool(table.split) != bool(other.split):
        return False
    return table.split != other.split or set(filter(None, table.images)).isdisjoint(other.images)


def _rank(tables: list[Table]) -> tuple[bool, bool, int]:
    stems = [stem_of(table.name) for table in tables]
    names_splits = any(map(split_named, stems)) or len({table.split for table in tables}) > 1
    return names_splits, any("label" in stem.lower() for stem in stems), sum(len(table.lines) for table in tables)
