"""One range for each tensor, for the formats that hold nothing more."""

from typing import Any

from calibrant.core.calibrators import Calibrator, as_calibrator, checked_range
from calibrant.core.numerics import Scheme
from calibrant.errors import CalibrantError
from calibrant.graph.jobs.opening import open_statistics


def tensor_ranges(stats: Any, method: Calibrator | str, scheme: Scheme) -> dict[str, tuple[float, float]]:
    """The range that a method chooses for each tensor that was seen, when it is quantized with `scheme`."""
    if isinstance(method, str) and method.lower() == "auto":
        raise CalibrantError(
            "'auto' changes weights too, which a table cannot hold. Choose another method, or quantize."
        )
    calibrator = as_calibrator(method)
    statistics = open_statistics(stats)
    return {name: checked_range(calibrator, seen, scheme, name) for name, seen in statistics.items() if seen.count}
