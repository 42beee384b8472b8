"""`init`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.data.sources.detect import read_source
from spotsweep.preflight.starter import has_gpu, starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import usable_name
from spotsweep.spec.references import locate
from spotsweep_flows.access.accounts import AwsAccount
from spotsweep_flows.access.output_file import is_stream, writing
from spotsweep_flows.commands.check import check
from spotsweep_flows.commands.options import Force
from spotsweep_flows.ui.console import say

Images = Annotated[str, Parameter(help="Your images.")]
Out = Annotated[Path, Parameter(alias="-o", allow_leading_hyphen=True, help="The sweep file to write.")]


def init(data: Images, /, *, out: Out = Path("sweep.yaml"), force: Force = False) -> None:
    source = locate(data, Path.cwd())
    folder = Path.cwd() if is_stream(out) else Path(os.path.realpath(out.parent))
    with writing(out, [Path(source)], lambda _: None if force else "exists") as file:
        listing = read_source(Data(source=source), partial(AwsAccount().fetch, stack=""))
        name = usable_name(re.sub(r"(\.tar)?\.\w+$", "", Path(source).name))
        file.write(starter(listing, _seen_from(folder, source), name, has_gpu()))
    if not is_stream(out):
        check(out)
        say(f"Wrote {out}. Next: spotsweep run {out}")


def _seen_from(folder: Path, source: str) -> str:
    """A path that lies nearby is relative, so that the two can move together."""
    if not Path(source).is_absolute() or (relative := os.path.relpath(source, folder)).startswith("../.."):
        return source
    return relative if relative[0] == "." else f"./{relative}"
