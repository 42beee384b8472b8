"""`audit`: finding the labels that are likely to be wrong."""

import io
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import pandas as pd
from cyclopts import Parameter

from spotsweep.audit.page import render_page
from spotsweep.data.sources.audits import is_audit, is_audit_page, page_beside
from spotsweep.errors import BadInput
from spotsweep.serving.csv import write_rows
from spotsweep.spec.config import Data
from spotsweep_flows.access.output_file import ReasonToKeep, is_stream, writing
from spotsweep_flows.auditing import audit_spec, auditing
from spotsweep_flows.commands.options import Force, Overrides
from spotsweep_flows.ui.console import say, warn

Images = Annotated[str, Parameter(help="Your labelled images, or a sweep file.")]
Out = Annotated[
    Path, Parameter(alias="-o", allow_leading_hyphen=True, help="The CSV file to write. The page goes beside it.")
]


def audit(data: Images, /, *, out: Out = Path("audit.csv"), overrides: Overrides = (), force: Force = False) -> None:
    if out.suffix.lower() in (".html", ".htm") or not out.name:
        raise BadInput(f"-o: {out} is no name for a CSV file. Give one such as audit.csv, and the page goes beside it.")
    spec = audit_spec(data, overrides)
    inputs = [Path(data), *_source_files(spec.config.data)]
    page = None if is_stream(out) else page_beside(out)
    with (  # The page is replaced last, since the earlier CSV file is recognised by it.
        writing(page, inputs, _keep_unless(is_audit_page, force)) if page else nullcontext() as page_file,
        writing(out, inputs, _keep_unless(is_audit, force)) as csv_file,
        auditing(spec) as findings,
    ):
        csv = _as_csv(findings.table)
        csv_file.write(csv)
        if page_file:
            page_file.write(render_page(findings, csv.encode()))
    summary = "\n".join(findings.summary())
    if page:
        say(f"{summary}\nWrote {out}. To see the images, open {page}")
    else:
        warn(summary)


def _source_files(data: Data) -> list[Path]:
    source = Path(data.source)
    labels = [data.labels] if isinstance(data.labels, str) else data.labels or []
    return [source, *(source / name for name in labels)]


def _keep_unless(is_ours: Callable[[Path], bool], force: bool) -> ReasonToKeep:
    return lambda file: None if force or is_ours(file) else "exists, and is not as `audit` wrote it"


def _as_csv(table: pd.DataFrame) -> str:
    text = io.StringIO()
    write_rows(text, [table.columns, *table.itertuples(index=False)])
    return text.getvalue()
