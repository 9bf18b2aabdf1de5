"""python -m benchmarks [SUITE [MODEL...]] prints Markdown tables; with no suite, all of them."""

import importlib
import sys

SUITES = (
    "leaderboard",
    "verdict",
    "hub",
    "parts",
    "targets",
    "litert",
    "language",
    "sizes",
    "memory",
    "gpu",
    "int4",
    "ablation",
    "observing",
    "scaling",
    "pytorch",
    "reports",
)

if sys.argv[1:] and sys.argv[1] not in SUITES:
    sys.exit(f"Choose a suite from: {', '.join(SUITES)}")
for suite in sys.argv[1:2] or SUITES:
    importlib.import_module(f"benchmarks.{suite}").run(*sys.argv[2:])
