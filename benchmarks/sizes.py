"""Draws the KL divergence against the size of the GGUF files that the language suite last made."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from benchmarks.language import MODELS
from benchmarks.models import CACHE

PLOT = Path(__file__).parents[1] / "docs" / "sizes.png"
TEXTS = {"wikitext": "WikiText", "code": "Python code"}


def run(name="granite"):
    model = MODELS[name]
    kinds = [kind for kind in model.llama_types if (CACHE / "language" / name / f"calibrant-{kind}.json").exists()]
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    figure.suptitle(f"{model.repository}: lower is better", fontsize=11)
    for axes, (text, title) in zip(figure.subplots(1, 2, sharey=True), TEXTS.items(), strict=True):
        for tool, prefix, colour in (
            ("llama.cpp, with an imatrix", "", "tab:gray"),
            ("Calibrant", "calibrant-", "tab:blue"),
        ):
            files = {kind: CACHE / "language" / name / f"{prefix}{kind}.json" for kind in kinds}
            rows = {kind: json.loads(file.read_text()) for kind, file in files.items()}
            points = {kind: (row["bytes"] / 1e6, row[text][0]) for kind, row in rows.items()}
            axes.plot(*zip(*sorted(points.values()), strict=True), "o-", color=colour, label=tool)
            for kind, point in points.items() if not prefix else ():
                axes.annotate(kind, point, (0, -15), textcoords="offset points", ha="center", fontsize=8, color=colour)
        axes.set(title=title, xlabel="File size, MB", yscale="log")
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.margins(0.12)
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("KL divergence from float")
    figure.axes[0].legend(fontsize=9)
    figure.savefig(PLOT, dpi=110)
