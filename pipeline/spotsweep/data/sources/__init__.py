"""Reading `data.source` into a Listing of labelled images. Start at detect.py.

To read another kind of source, write a function from SourceFiles to a Listing, and add it to READERS in detect.py.
To read another kind of labels file, add it to FORMATS in tables/formats.py.
Sources hand over each label as they find it, and labels/ reads it as the task requires.
"""
