"""Labels from one table, or from several that label different images."""

import posixpath

from spotsweep.data.listing import NO_LABEL, held_out_split, tidy
from spotsweep.data.sources.advice import some_of
from spotsweep.data.sources.columns import LABEL, no_such_column, plain
from spotsweep.data.sources.files import SourceFiles, file_name, folder_of
from spotsweep.data.sources.flags import refuse_uncertain
from spotsweep.data.sources.image_files.candidate import Candidate, Labelled, with_splits_of_folders
from spotsweep.data.sources.tables.table import Table
from spotsweep.data.sources.unsupported import nothing_to_read, unread_images
from spotsweep.errors import BadInput


def from_tables(tables: list[Table], files: SourceFiles, folders: Candidate | None) -> Candidate:
    """Several tables are the splits that their names, or their folders' names, say."""
    candidate = Candidate(_origin(tables), settings_for(tables), label_column=tables[0].label_column or "")
    if tables[0].label_column and len({table.label_column for table in tables}) == 1:
        candidate.settings["label_column"] = tables[0].label_column
    _add_flag_columns(candidate, tables)
    for table in tables:
        _add_rows(candidate, table, table.split if len(tables) > 1 else None, files)
    if files.table and candidate.unreadable and not any(tables[0].images):
        raise _no_images_beside(tables[0], candidate.unreadable[0][0], files)
    if folders:
        _add_training_folders(candidate, folders)
    candidate.base = _common_folder(tables, candidate.images)
    rows = with_splits_of_folders(candidate.images + candidate.blank, candidate.base)
    candidate.blank = [row for row in rows if not row.label]
    candidate.images = with_splits_of_folders(candidate.images, candidate.base)
    named = {image for table in tables for image in table.images}.union(image.name for image in candidate.images)
    if unnamed := [name for name in files.images if name not in named]:
        candidate.notes.append(
            f"Images that have no label were left out: {len(unnamed):,}, such as {tidy(unnamed[0])}."
        )
    return candidate


def settings_for(tables: list[Table]) -> dict[str, object]:
    names = [tidy(table.name) for table in tables]
    return {"labels": names if len(names) > 1 else names[0]}


def names_of(tables: list[Table]) -> str:
    names = [tidy(table.name) for table in tables]
    return " and ".join(names) if len(names) <= 3 else some_of(names)


def _origin(tables: list[Table]) -> str:
    first = tables[0]
    if first.flag_columns:
        return f"the {'0/1' if first.has_tag_columns else 'one-hot'} columns of {names_of(tables)}"
    if not first.label_column:
        return f"the folders of the images in {names_of(tables)}"
    if plain(first.label_column) in LABEL:
        return names_of(tables)
    return f"the column {first.label_column} of {names_of(tables)}"


def _add_flag_columns(candidate: Candidate, tables: list[Table]) -> None:
    """Record the 0/1 columns. If they are tags, every table must say of each whether it is present."""
    candidate.flag_columns = list(dict.fromkeys(name for table in tables for name in table.flag_columns))
    if not any(table.has_tag_columns for table in tables):
        return
    candidate.settings["label_column"] = candidate.flag_columns
    for table in tables:
        if not table.columns.keys() >= set(candidate.flag_columns):
            raise no_such_column("label_column", candidate.flag_columns, tidy(table.name), list(table.columns))
        rows = [row for row, image in enumerate(table.images) if image and image not in table.finder.files.excluded]
        refuse_uncertain({name: table.columns[name] for name in candidate.flag_columns}, rows, table.where)


def _add_rows(candidate: Candidate, table: Table, table_split: str | None, files: SourceFiles) -> None:
    cells = table.columns[table.image_column]
    for row, (image, label) in enumerate(zip(table.images, _labels(table), strict=True)):
        if image in files.excluded:
            continue
        if image and label:
            candidate.images.append(Labelled(image, label, table.splits[row] or table_split))
            if label not in candidate.first_seen:
                candidate.first_seen[label] = table.where(row)
        elif image:
            candidate.blank.append(Labelled(image, label, table.splits[row] or table_split))
            candidate.unreadable.append((cells[row], NO_LABEL))
        else:
            candidate.unreadable.append((cells[row] or table.where(row), f"no such file (line {table.lines[row]})"))


def _no_images_beside(table: Table, example: str, files: SourceFiles) -> BadInput:
    if unread_images(files):
        return nothing_to_read(files, str(files.root))
    return BadInput(
        f"{table.path}: names {example}, but there is no such file under its folder, and none of its rows has one. "
        "Correct its paths, or name a folder that holds both the table and the images as data.source."
    )


def _labels(table: Table) -> list[str]:
    if table.labels is not None:
        return table.labels
    folders = [file_name(folder_of(image or "")) for image in table.images]  # It may only list the images of a split.
    if table.unexplained or table.data.label_column or len(set(folders) - {""}) < 2:
        raise table.unclear_labels()
    return folders


def _add_training_folders(candidate: Candidate, folders: Candidate) -> None:
    """Tables may label only a flat val or test folder, while the training images lie in class folders."""
    trains = any(image.split == "train" for image in folders.images)
    if not (trains and candidate.images) or any(image.name in folders.labels for image in candidate.images):
        return
    classes = {label.lstrip("0"): label for label in folders.classes}  # The class 7 may be the folder 00007.
    held_out = [
        Labelled(name, classes.get(label.lstrip("0"), label), split or held_out_split(folder_of(name)))
        for name, label, split in candidate.images
    ]
    if all(image.split in ("val", "test") for image in held_out):
        candidate.images = folders.images + held_out
        candidate.origin = f"{folders.origin}, and from {candidate.origin}"


def _common_folder(tables: list[Table], images: list[Labelled]) -> str:
    """Return the folder of the tables, with its slash, if the images lie below it. Otherwise it is the root."""
    common = posixpath.commonpath([folder_of(table.name) for table in tables]) + "/"
    return common if all(image.name.startswith(common) for image in images) else ""
