"""The model card of a quantized folder: where the model came from, and what was measured."""

import json
import re

import yaml

from calibrant.errors import printable, warn
from calibrant.hub.folder import ModelFolder
from calibrant.support.files import read_bytes
from calibrant.version import __version__

_INHERITED = ("license", "license_name", "license_link", "pipeline_tag")  # they hold for the quantized model too
_FRONT_MATTER = re.compile(r"---[ \t]*\r?\n(.*?)\n---", re.DOTALL)


def model_card(source: ModelFolder, evidence: str) -> str:
    """The text of README.md, with the metadata that the Hub reads.

    Args:
        source: The float model.
        evidence: The figures that are safe to publish, as plain text.
    """
    metadata: dict[str, object] = {"tags": ["calibrant", "quantized"], **_inherited(source)}
    if source.hub_name:
        metadata |= {"base_model": source.hub_name, "base_model_relation": "quantized"}
    front_matter = "\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items())
    name = printable(source.public_name)
    lines = "\n".join(map(printable, evidence.splitlines()))
    name_quote = _quote_for(name, shortest=1)
    fence = _quote_for(lines, shortest=3)
    return (
        f"---\n{front_matter}\n---\n\n"
        f"# {name_quote} {name} {name_quote}, quantized\n\n"
        f"{fence}text\n{lines}\n{fence}\n\n"
        f"Quantized by Calibrant {__version__}. The float model's licence and limits apply. "
        "The figures hold for the data and the machine of that run. `calibrant compare` measures them on yours.\n"
    )


def _inherited(source: ModelFolder) -> dict[str, str | list[str]]:
    if source.card is None:
        return {}
    front_matter = _FRONT_MATTER.match(read_bytes(source.card).decode("utf-8-sig", errors="replace").lstrip())
    try:
        metadata = yaml.safe_load(front_matter[1]) if front_matter else None
    except (yaml.YAMLError, ValueError, RecursionError):
        warn(f"The metadata of {source.card} is not valid YAML, so the output's card names no licence. Add it there.")
        return {}
    given = metadata if isinstance(metadata, dict) else {}
    return {key: given[key] for key in _INHERITED if _is_text(given.get(key))}


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))


def _quote_for(text: str, shortest: int) -> str:
    """A run of backticks longer than any in `text`, so that Markdown shows all between two of them as it is."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)
