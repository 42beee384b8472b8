"""Small copies of published data sets' layouts, and a way to follow a refusal's advice."""

import io
import json
import re
import shlex

import numpy as np
from PIL import Image

from spotsweep.data.sources.detect import read_source
from spotsweep.errors import BadInput
from spotsweep.spec.load import with_overrides
from spotsweep.spec.spec import validate
from support import picture


def encoded(image):
    contents = io.BytesIO()
    image.save(contents, "PNG")
    return contents.getvalue()


PHOTO = encoded(picture(0, 0))
MASK = encoded(Image.fromarray(np.tri(12, dtype=np.uint8) * 255))


def write(root, names, contents=PHOTO):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents)


def write_table(path, *lines):
    write(path.parent, [path.name], "\n".join(lines).encode() + b"\n")


def flat(root, header, cells, count=12):
    """Writes images in one folder, and labels.csv with `cells(i)` after the path of each."""
    write(root, [f"images/p{i}.png" for i in range(count)])
    write_table(root / "labels.csv", header, *(f"images/p{i}.png,{cells(i)}" for i in range(count)))
    return root


def listed(source, *overrides):
    tree = with_overrides({"data": {"source": str(source)}}, overrides)
    return read_source(validate(tree).data, None)


def refusal(source, *overrides):
    try:
        listed(source, *overrides)
    except BadInput as error:
        return str(error)
    raise AssertionError("The source was accepted.")


def advice(message):
    """Returns the overrides of each piece of advice, having checked that its lines for the sweep file say the same."""
    choices = []
    for lines, options in re.findall(r"add (`.*?`) under `data:`, or pass (.*?)\.?$", message, re.MULTILINE):
        overrides = shlex.split(options)[1::2]
        in_file = "data={}".format("\n".join(re.findall(r"`(.*?)`", lines)))
        assert with_overrides({}, [in_file]) == with_overrides({}, overrides)
        choices.append(overrides)
    return choices


def classes(listing):
    return sorted({item.label for item in listing.items})


def tags(listing):
    assert listing.task == "multilabel"
    return {item.name: json.loads(item.label) for item in listing.items}


def numbers(listing):
    assert listing.task == "regression"
    return [float(item.label) for item in listing.items]


def splits(listing):
    return {item.split for item in listing.items}


def notes(listing):
    return "\n".join(listing.notes)
