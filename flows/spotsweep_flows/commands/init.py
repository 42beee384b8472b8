"""`init`: writing a first sweep file for some images."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from spotsweep.data.sources.detect import read_source
from spotsweep.errors import BadInput
from spotsweep.hardware import has_gpu
from spotsweep.preflight.starter import starter
from spotsweep.spec.config import Data
from spotsweep.spec.load import usable_name, with_overrides
from spotsweep.spec.references import locate
from spotsweep.spec.spec import Spec
from spotsweep_flows.access.accounts import AwsAccount
from spotsweep_flows.access.output_file import is_stream, writing
from spotsweep_flows.commands.check import check
from spotsweep_flows.commands.options import Force, Overrides
from spotsweep_flows.ui.console import say

Images = Annotated[str, Parameter(help="Your images.")]
Out = Annotated[Path, Parameter(alias="-o", allow_leading_hyphen=True, help="The sweep file to write.")]


def init(data: Images, /, *, out: Out = Path("sweep.yaml"), overrides: Overrides = (), force: Force = False) -> None:
    source = locate(data, Path.cwd())
    folder = Path.cwd() if is_stream(out) else Path(os.path.realpath(out.parent))
    with writing(out, [Path(source)], lambda _: None if force else "exists") as file:
        section = _data_section(source, overrides)
        listing = read_source(section, partial(AwsAccount().fetch, stack=""))
        name = usable_name(re.sub(r"(\.tar)?\.\w+$", "", Path(source).name))
        written = section.model_copy(update={"source": _seen_from(folder, source)})
        file.write(starter(listing, written, name, has_gpu(), overrides))
    if not is_stream(out):
        check(out)
        say(f"Wrote {out}. Next: spotsweep run {out}")


def _data_section(source: str, overrides: Overrides) -> Data:
    """Return the data section that the overrides give. All of them are checked, before any data is read."""
    data = Spec(with_overrides({"data": {"source": source}}, overrides)).config.data
    if data.source != source:
        raise BadInput("--set data.source: init takes the source as its first argument. Give it there.")
    return data


def _seen_from(folder: Path, source: str) -> str:
    """A path that lies nearby is relative, so that the two can move together."""
    if not Path(source).is_absolute():
        return source
    relative = os.path.relpath(source, folder)
    if relative.startswith("../.."):
        return source
    return relative if relative[0] == "." else f"./{relative}"
