"""The manual says what the product does."""

import json
import re
import runpy
import shlex

import jsonschema
import pytest
from ruamel.yaml import YAML

from spotsweep.spec.load import load
from spotsweep_flows.cli import app
from support import ROOT, SPOTSWEEP, answers, free_port, result_in, spotsweep, started, wait_for, write_photos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def commands(pages):
    lines = (
        shlex.split(line, comments=True)
        for block in blocks("sh", pages)
        for line in re.findall("^spotsweep .*", block, re.MULTILINE)
    )
    return [words[1:] for words in lines]


def test_the_readmes_commands_run_as_written(here, prefect, monkeypatch):
    monkeypatch.setenv("SPOTSWEEP_MOTO_HOME", str(here / "moto"))
    write_photos(here / "photos", count=20)
    write_photos(here / "new-photos", count=1, start=50)
    for command in commands(PAGES[:1]):
        if command == ["ui"]:
            with started(*SPOTSWEEP, "ui", "--port", port := free_port()):
                wait_for(lambda: answers(f"http://127.0.0.1:{port}"))
        elif command[0] == "schedule":
            with (here / "sweep.yaml").open("a") as file:
                file.write(re.search("like (schedule: .*)", PAGES[0].read_text())[1])
            with started(*SPOTSWEEP, *command, env={"PREFECT_API_URL": prefect, "PREFECT_HOME": str(here)}) as server:
                assert "31 times" in server.stdout.readline() and "Serving it" in server.stdout.readline()
        elif "aws" not in command and command != ["deploy"]:
            spotsweep(*command)
    assert result_in("runs/photos-moto")["cloud"]["launches"] > 1
    assert len((here / "predictions.csv").read_text().splitlines()) == 3


def test_every_documented_command_parses():
    assert all(app.parse_args(command, exit_on_error=False) for command in commands(PAGES))


def test_every_documented_sweep_file_loads_and_fits_the_schema(tmp_path):
    schema = json.loads((ROOT / "docs" / "sweep.schema.json").read_text())
    for text in [*blocks("yaml"), *(path.read_text() for path in (ROOT / "examples").glob("*.yaml"))]:
        (tmp_path / "sweep.yaml").write_text(text)
        assert load(tmp_path / "sweep.yaml").plan
        jsonschema.validate(YAML(typ="safe", pure=True).load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"data": {"source": "digits"}, "train": {"epoch": 1}}, schema)


def test_the_reference_is_up_to_date():
    reference = runpy.run_path(ROOT / "docs" / "reference.py")
    assert (ROOT / "docs" / "sweep-file.md").read_text() == reference["page"]()
    assert (ROOT / "docs" / "sweep.schema.json").read_text() == reference["schema"]()
