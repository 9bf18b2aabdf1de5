"""From the data that people have to checked batches, streamed.

`sources` finds the files and gives each to its reader, which yields items. `matching` pairs an item's arrays with the
model's inputs, `cutting` divides the items into batches, and `batches` loads, checks and labels them.
For a model with a state, `streams` then joins consecutive calls into passages.
"""

from calibrant.data.batches import Batch, batches
from calibrant.data.completing import complete_data
from calibrant.data.options import Data, with_absolute_paths
from calibrant.data.passages import Passage, Player
from calibrant.data.sample import Boxes, Sample, Side
from calibrant.data.spec import Feed, InputSpec
from calibrant.data.summary import ReadingSummary, describe_reading

__all__ = [
    "Batch",
    "Boxes",
    "Data",
    "Feed",
    "InputSpec",
    "Passage",
    "Player",
    "ReadingSummary",
    "Sample",
    "Side",
    "batches",
    "complete_data",
    "describe_reading",
    "with_absolute_paths",
]
