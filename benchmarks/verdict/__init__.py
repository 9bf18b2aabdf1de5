"""Holds Calibrant's verdicts, intervals and budgets against the truth.

python -m benchmarks verdict [sabotage|coverage|budgets|leaderboard [MODEL...]]
"""

import warnings

from benchmarks import leaderboard
from benchmarks.verdict import coverage, sabotage

PARTS = {
    "sabotage": sabotage.run,
    "coverage": coverage.intervals,
    "budgets": coverage.budgets,
    "leaderboard": leaderboard.verdicts,
}


def run(part=None, *names):
    warnings.simplefilter("ignore")
    for each in [part] if part else PARTS:
        PARTS[each](*names)
