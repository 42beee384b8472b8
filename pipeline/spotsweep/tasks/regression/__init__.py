"""Each image has a number."""
