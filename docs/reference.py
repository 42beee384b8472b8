"""Writes the table of keys in sweep-file.md, and sweep.schema.json, from the sweep file's types.

python docs/reference.py
"""

import json
from pathlib import Path

from spotsweep.spec.config import SWEEPABLE, Config
from spotsweep.spec.section import Section

HERE = Path(__file__).parent
MARK = "<!-- docs/reference.py writes the rest of this page. -->\n"


def table(section: type[Section]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        if field.description:
            default = (
                "required"
                if field.is_required()
                else ""
                if field.default in (None, {})
                else f"`{json.dumps(field.default).replace(chr(34), '')}`"
            )
            schema = section.model_json_schema()["properties"][key]
            values = next((each["enum"] for each in [schema, *schema.get("anyOf", [])] if "enum" in each), [])
            options = f" One of {', '.join(f'`{value}`' for value in values)}." * bool(values)
            rows.append(f"| `{key}` | {default} | {field.description}{options} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    sections = {key: field.annotation for key, field in Config.model_fields.items() if not field.description}
    written = (HERE / "sweep-file.md").read_text().partition(MARK)[0]
    return f"{written}{MARK}\n{table(Config)}" + "".join(
        f"\n### {key}\n\n{table(kind)}" for key, kind in sections.items()
    )


def schema() -> str:
    def closed(**keys: dict) -> dict:
        return {"type": "object", "properties": keys, "required": [next(iter(keys))], "additionalProperties": False}

    root = Config.model_json_schema()
    ends = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    ranges = [closed(**{kind: ends}, steps={"type": "integer", "minimum": 2}) for kind in ("uniform", "log", "int")]
    root["$defs"]["Axis"] = {"anyOf": [closed(choice={"type": "array", "minItems": 1}), *ranges]}
    for path in SWEEPABLE:
        section, _, key = path.partition(".")
        keys = root["$defs"][section.title()]["properties"]
        for name in [key] if key else keys:
            keys[name] = {"description": keys[name].pop("description"), "anyOf": [keys[name], {"$ref": "#/$defs/Axis"}]}
        if not key:
            block = {"$ref": f"#/$defs/{section.title()}"}
            root["properties"][section] = {"anyOf": [block, closed(choice={"type": "array", "items": block})]}
    return json.dumps(root, indent=1) + "\n"


if __name__ == "__main__":
    (HERE / "sweep-file.md").write_text(page())
    (HERE / "sweep.schema.json").write_text(schema())
