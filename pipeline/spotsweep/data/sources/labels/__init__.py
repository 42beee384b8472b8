"""Turning the cells that a source holds into labels: classes, tags or numbers. Start at readers.py."""
