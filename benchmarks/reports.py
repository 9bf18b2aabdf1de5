"""Writes the reports that the manual shows, as pages and as pictures, into the current folder."""

import shutil
import tempfile
from pathlib import Path

import calibrant
from benchmarks import datasets, peers
from benchmarks.models import onnx_path


def run(name="distilbert"):
    from playwright.sync_api import sync_playwright

    model, data, held_out = onnx_path(name), datasets.calibration_folder(name), datasets.evaluation(name)[0][:8]
    calibrant.quantize(model, data, eval_data=held_out).report("report.html")
    with tempfile.TemporaryDirectory() as scratch:
        peers.ort_defaults(name, data, Path(scratch, "q.onnx"))
        calibrant.compare(model, Path(scratch, "q.onnx"), held_out).report("report-collapse.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        for stem, height in (("report", 800), ("report-collapse", 1280)):
            page.set_viewport_size({"width": 1100, "height": height})
            page.goto(Path(f"{stem}.html").absolute().as_uri())
            page.screenshot(path=f"{stem}.png")
            print(f"{stem}.html: {Path(f'{stem}.html').stat().st_size / 1e6:.2f} MB")
