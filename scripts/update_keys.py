"""Writes the schema's keys into pyproject.toml and docs/configuration.md. A test runs the check."""

import json
import typing
from pathlib import Path

from dtfl_flower.config.schema import FIELDS, FLOWER_DEFAULTS

ROOT = Path(__file__).resolve().parents[1]


def flower_table() -> str:
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in FLOWER_DEFAULTS.items())


def manual_table() -> str:
    lines = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in FIELDS.items():
        meaning = " ".join((field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            choices = typing.get_args(field.annotation)
            meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
        lines.append(f"| `{key}` | `{json.dumps(field.default)}` | {meaning} |")
    return "\n".join(lines) + "\n"


def updated_files() -> dict[Path, str]:
    """Return each file with all that follows its heading made anew."""
    parts = {
        ROOT / "pyproject.toml": ("[tool.flwr.app.config]\n", flower_table()),
        ROOT / "docs/configuration.md": ("## Keys\n", manual_table()),
    }
    return {
        path: path.read_text(encoding="utf-8").partition(heading)[0] + heading + table
        for path, (heading, table) in parts.items()
    }


if __name__ == "__main__":
    for path, text in updated_files().items():
        path.write_text(text, encoding="utf-8")
