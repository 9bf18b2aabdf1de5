"""The texts of the language suite, as files for llama.cpp and as windows of tokens."""

import sysconfig
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.models import DATA

WINDOW = 512
WINDOWS = {"calibration": 16, "wikitext": 8, "code": 4}
EVALUATED = ("wikitext", "code")
_MODULES = ("argparse.py", "heapq.py", "shutil.py", "statistics.py", "tarfile.py", "textwrap.py")
_CHARACTERS_OF_EACH = 2500


def write_texts(checkpoint, folder):
    """NAME.txt and NAME.npy for each text, with the same tokens in both."""
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    sources = {"calibration": _wikitext("valid"), "wikitext": _wikitext("test"), "code": python_code()}
    for name, text in sources.items():
        count = WINDOWS[name] * WINDOW
        encoding = tokenizer.encode(text, add_special_tokens=False)
        np.save(folder / f"{name}.npy", np.reshape(encoding.ids[:count], (-1, WINDOW)))
        end = encoding.offsets[count][1]  # one token more, as llama.cpp drops a last line break
        (folder / f"{name}.txt").write_text(text[:end], encoding="utf-8")


def _wikitext(part):
    return (DATA / "wikitext2" / f"wiki.{part}.raw").read_text(encoding="utf-8")[:100_000]


def python_code():
    """A piece from the middle of several modules of the standard library."""
    pieces = []
    for module in _MODULES:
        text = (Path(sysconfig.get_path("stdlib")) / module).read_text(encoding="utf-8")
        start = text.index("\n", len(text) // 2)
        pieces.append(text[start : start + _CHARACTERS_OF_EACH])
    return "\n".join(pieces)
