"""The sweep folder: its keys, its records, the claims on its tasks and its result."""
