"""From the data that people have to checked batches, streamed."""

from calibrant.data.batches import Batch, batches
from calibrant.data.options import Data
from calibrant.data.sample import Boxes, Sample
from calibrant.data.spec import Feed, InputSpec

__all__ = ["Batch", "Boxes", "Data", "Feed", "InputSpec", "Sample", "batches"]
