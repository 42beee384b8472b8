"""The Markdown that MLflow shows with a model. The user's text goes in indented blocks, where nothing is markup."""

import textwrap

from spotsweep.formatting import brief, describe, without_password
from spotsweep.state.result import SweepResult

MOST_CLASSES = 20
MAX_FACT_LINES = 6  # MLflow takes descriptions of up to 5,000 characters.

REGISTERED_MODEL = (
    "Image models that spotsweep trained. Each version's description gives its test scores, and says how to load it."
)
USAGE = """\
The model takes a DataFrame whose `image` column holds image files in base64, and gives a row for each. It needs \
neither spotsweep nor torch.

    import base64
    from pathlib import Path

    import mlflow
    import pandas as pd

    mlflow.set_tracking_uri({tracking_uri!r})
    model = mlflow.pyfunc.load_model({model_uri!r})
    image = base64.b64encode(Path("image.jpg").read_bytes()).decode()
    print(model.predict(pd.DataFrame({{"image": [image]}})))
"""


def describe_model(sweep_name: str, result: SweepResult, tracking_uri: str, model_uri: str) -> str:
    """Return what the model is, how it scored and how to load it."""
    facts = "\n".join(_wrapped(line) for line in _facts(sweep_name, result))
    usage = USAGE.format(tracking_uri=without_password(tracking_uri), model_uri=model_uri)
    return f"The winner of a spotsweep sweep.\n\n{textwrap.indent(facts, '    ')}\n\n{usage}"


def _facts(sweep_name: str, result: SweepResult) -> list[str]:
    winner = result.winner
    assert winner
    scores = [f"{name} {brief(value)}" for name, value in winner.test.items() if value is not None]
    facts = [
        f"Sweep: {sweep_name}",
        f"Trial: {winner.number} {describe(winner.params)}",
        f"Scores on {result.data.test:,} test images: {', '.join(scores)}",
    ]
    if classes := result.classes:
        others = f" and {len(classes) - MOST_CLASSES:,} more" if len(classes) > MOST_CLASSES else ""
        facts.append(f"Labels: {', '.join(classes[:MOST_CLASSES])}{others}")
    return facts


def _wrapped(line: str) -> str:
    return textwrap.fill(line.replace("\0", ""), 100, subsequent_indent="  ", max_lines=MAX_FACT_LINES)
