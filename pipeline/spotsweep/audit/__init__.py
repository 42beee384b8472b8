"""Finding the labels that are likely to be wrong."""
