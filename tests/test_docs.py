"""Runs the `python` and `sh` blocks of the manual, a page at a time, in a folder with the files that they name."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import cnn, feeds, session, transformer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
RUNNABLE = [
    page for page in PAGES if {kind for _, kind, _ in BLOCK.findall(page.read_text("utf-8"))} & {"python", "sh"}
]
RELEASED = sorted((ROOT / "tests/released/manual").glob("*.md"))  # the examples of the released manual


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(cnn(), "model.onnx")
    onnx.save(transformer(), "encoder.onnx")
    for seed, folder in enumerate(("samples", "held_out", "photos")):
        Path(folder).mkdir()
        for index, feed in enumerate(feeds(8, 3, 12, 12, seed=seed)):
            if folder == "photos":
                Image.fromarray(np.clip(feed["x"][0].T * 60 + 128, 0, 255).astype("u1")).save(f"photos/{index}.jpg")
            else:
                np.savez(f"{folder}/batch_{index}.npz", **feed)
    np.save("labels.npy", session(cnn()).run(None, dict(np.load("held_out/batch_0.npz")))[0].argmax(1))
    Path("preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(200)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    np.savetxt("sentences.txt", np.random.default_rng(0).integers(0, 200, (100, 9)), "%d")


@pytest.mark.parametrize("page", RUNNABLE + RELEASED, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_examples_run(page, project, cli):
    names = {}
    for file, kind, text in BLOCK.findall(page.read_text("utf-8")):
        if file:
            Path(file).write_text(text)
        elif kind == "python":
            exec(compile(text, page, "exec"), names)
        elif kind == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line)
                run = cli(*arguments)
                assert (program, run.status) == ("calibrant", 0), f"{line}\n{run.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
