"""Telling what `audit` wrote from what people wrote. The page beside an audit's CSV file holds that file's checksum."""

import hashlib
from pathlib import Path

PAGE_START = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    '<meta name="generator" content="spotsweep audit">\n'
)


def page_beside(csv: Path) -> Path:
    return csv.with_suffix(".html")


def checksum_tag(csv: bytes) -> str:
    return f'<meta name="csv-sha256" content="{hashlib.sha256(csv).hexdigest()}">\n'


def is_audit_page(file: Path) -> bool:
    return _starts_with(file, PAGE_START)


def is_audit(file: Path) -> bool:
    """Return whether a file is the CSV of an audit, and nobody has edited it."""
    page = page_beside(file)
    return is_audit_page(page) and _starts_with(page, PAGE_START + checksum_tag(file.read_bytes()))


def _starts_with(file: Path, text: str) -> bool:
    try:
        with file.open("rb") as contents:
            return contents.read(len(text)) == text.encode()
    except OSError:
        return False
