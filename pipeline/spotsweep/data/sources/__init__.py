"""A reader for each kind of `data.source`. Each gives a Listing of labelled images."""
