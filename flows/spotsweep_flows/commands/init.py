"""`init`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.data.sources import read_source
from spotsweep.data.starter import has_gpu, starter
from spotsweep.errors import BadInput
from spotsweep.spec.config import Data
from spotsweep.spec.load import usable_name
from spotsweep.spec.locate import locate
from spotsweep_flows.commands.check import check
from spotsweep_flows.console import say
from spotsweep_flows.places import fetch

Images = Annotated[str, Parameter(help="Your images.")]


def init(data: Images, /, *, out: Annotated[Path, Parameter(alias="-o")] = Path("sweep.yaml")) -> None:
    if out.exists():
        raise BadInput(f"{out} exists. Remove it, or name another file with -o.")
    source = locate(data, Path.cwd())
    listing = read_source(Data(source=source), partial(fetch, on="aws", stack=""))
    name = usable_name(re.sub(r"(\.tar)?\.\w+$", "", Path(source).name))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(starter(listing, _seen_from(out.resolve().parent, source), name, has_gpu()), encoding="utf-8")
    check(out)
    say(f"Wrote {out}. Next: spotsweep run {out}")


def _seen_from(folder: Path, source: str) -> str:
    """A path that lies nearby is relative, so that the two can move together."""
    if not Path(source).is_absolute() or (relative := os.path.relpath(source, folder)).startswith("../.."):
        return source
    return relative if relative[0] == "." else f"./{relative}"
