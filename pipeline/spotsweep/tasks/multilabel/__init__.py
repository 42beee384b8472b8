"""Each image has any number of tags."""
