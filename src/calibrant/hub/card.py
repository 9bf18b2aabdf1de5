"""The model card of a quantized folder: where the model came from, and what was measured."""

import json
import re

from calibrant.errors import printable
from calibrant.files import read_bytes
from calibrant.hub.folder import ModelFolder
from calibrant.version import __version__

# Lines of the source's card that hold for the quantized model too.
_INHERITED = re.compile(
    r"^(license|license_name|license_link|pipeline_tag): *[\"']?([\w.:/-]+)[\"']?\s*$", re.MULTILINE
)
_FRONT_MATTER = re.compile(r"---\r?\n(.*?)\n---", re.DOTALL)


def model_card(source: ModelFolder, evidence: str) -> str:
    """The text of README.md, with the metadata that the Hub reads.

    Args:
        source: The float model.
        evidence: The comparison with it, as plain text.
    """
    metadata: dict[str, object] = {"tags": ["calibrant", "quantized"], **_inherited(source)}
    if source.hub_name:
        metadata |= {"base_model": source.hub_name, "base_model_relation": "quantized"}
    front_matter = "\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items())
    name = printable(source.hub_name or source.path.resolve().name)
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


def _inherited(source: ModelFolder) -> dict[str, str]:
    if source.card is None:
        return {}
    front_matter = _FRONT_MATTER.match(read_bytes(source.card).decode("utf-8-sig", errors="replace"))
    return dict(_INHERITED.findall(front_matter[1])) if front_matter else {}


def _quote_for(text: str, shortest: int) -> str:
    """A run of backticks longer than any in `text`, so that Markdown shows all between two of them as it is."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)
