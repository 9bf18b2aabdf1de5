"""Orders layers by the harm that quantizing them does to the model's output, in few runs of the model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from calibrant.progress import track

_GROUP = 8
_UNRANKED_SHARE = 0.5  # of the error that the budget allows


class Harm(NamedTuple):
    """With only some layers quantized."""

    sqnr_db: float
    divergence: float = 0.0  # for a language model, where it counts instead


def rank(names: Sequence[str], measure: Callable[[Sequence[str]], Harm], min_sqnr: float | None) -> dict[str, str]:
    """The worst first, each with the evidence.

    Given `min_sqnr`, neighbours are tried in groups. Only the worst groups are taken apart, until the others together
    are well within it.
    """
    groups: list[tuple[Harm, Sequence[str]]] = []
    if min_sqnr is not None and len(names) > 2 * _GROUP:
        parts = [names[start : start + _GROUP] for start in range(0, len(names), _GROUP)]
        groups = sorted((measure(part), part) for part in track(parts, "Ranking groups of layers", len(parts)))
        while sum(10 ** ((min_sqnr - harm.sqnr_db) / 10) for harm, _ in groups) > _UNRANKED_SHARE:
            del groups[0]
    harmless = {name: f"its group gives {harm.sqnr_db:.1f} dB" for harm, part in groups for name in part}
    suspects = [name for name in names if name not in harmless]
    harms = {name: measure([name]) for name in track(suspects, "Ranking layers", len(suspects))}
    suspects.sort(key=lambda name: -harms[name].divergence or harms[name].sqnr_db)
    return {name: f"quantized alone it gives {harms[name].sqnr_db:.1f} dB" for name in suspects} | harmless
