"""Groups image files into batches. A file is decoded only when its batch is loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data.images.choosing import choose_processor
from calibrant.data.images.decoding import ImageReader, image_size
from calibrant.data.images.geometry import Box, Size
from calibrant.data.images.layout import ImageInput, image_input
from calibrant.data.images.processor import MASK, PIXELS, Processor
from calibrant.data.item import Item, Lazy
from calibrant.data.options import Data
from calibrant.data.sample import Sample
from calibrant.data.spec import InputSpec
from calibrant.errors import CalibrantError

_BATCH_SIZE = 4  # larger batches run a little faster, and hold more activations in memory

Shapes = Mapping[str, tuple[int, ...]]


def read_files(files: Sequence[Path], data: Data, specs: Sequence[InputSpec]) -> Iterator[Item]:
    """Neighbouring images share a batch if the processor gives them the same size."""
    layout = image_input(data, specs)
    choice = choose_processor(data, layout)
    feeder = _Feeder(ImageReader(files), choice.processor, layout, specs)
    batch_size = 1
    if layout.has_batch_axis:
        batch_size = layout.spec.fixed(0) or data.batch_size or _BATCH_SIZE

    def shapes_of(file: Path) -> Shapes:
        # Where all images come out alike, any size tells their shapes, and no file is opened.
        return feeder.shapes(choice.size or image_size(file))

    for shapes, alike in groupby(files, shapes_of):
        while batch := list(islice(alike, batch_size)):
            yield _item(batch, shapes, feeder)


@dataclass(frozen=True)
class _Feeder:
    """Gives a processor's outputs to the model's inputs: the pixels to the image input, and the others by name."""

    reader: ImageReader
    processor: Processor
    layout: ImageInput
    specs: Sequence[InputSpec]

    def shapes(self, image: Size) -> Shapes:
        frame = self.processor.frame(image)
        channels = self.layout.channels
        shapes = {spec.name: frame.shapes[spec.name] for spec in self.specs if spec.name in frame.shapes}
        shapes[self.layout.spec.name] = (*frame.size, channels) if self.layout.channels_last else frame.shapes[PIXELS]
        for spec in self.specs:
            if spec.name == MASK and spec.shape:
                # Some exports fix the mask at a small size of its own, which the model then resizes.
                last = len(spec.shape) - 1
                shapes[MASK] = (spec.fixed(last - 1) or frame.size.height, spec.fixed(last) or frame.size.width)
        return shapes

    def feed(self, file: Path, shapes: Shapes) -> dict[str, np.ndarray]:
        image = self.reader.read(file, self.layout.channels)
        try:
            arrays = self.processor.process(image)
        except CalibrantError as error:
            raise CalibrantError(f"{file} cannot be preprocessed: {error}") from error
        pixels = arrays[PIXELS]
        arrays[self.layout.spec.name] = pixels.transpose(1, 2, 0) if self.layout.channels_last else pixels
        if MASK in shapes and (MASK not in arrays or arrays[MASK].shape != shapes[MASK]):
            crop = self.processor.frame(Size(image.height, image.width)).crop
            arrays[MASK] = _mask(crop, Size(*shapes[MASK]))
        for name, shape in shapes.items():
            if arrays[name].shape != shape:
                raise CalibrantError(
                    f"The processor gives {file} the shape {arrays[name].shape} for input {name!r}, which takes "
                    f"{shape}. Check that the config belongs to this model."
                )
        return {name: arrays[name] for name in shapes}


@dataclass(frozen=True)
class _Samples(Sequence[Sample]):
    """A sample's crop takes opening its file, which a worker should do only for its own batches."""

    files: Sequence[Path]
    processor: Processor

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Samples(self.files[index], self.processor)
        file = self.files[index]
        return Sample(str(file), image=file, crop=self.processor.frame(image_size(file)).crop)


def _item(files: Sequence[Path], shapes: Shapes, feeder: _Feeder) -> Item:
    @cache  # several inputs come from one decoding
    def feed(file: Path) -> dict[str, np.ndarray]:
        return feeder.feed(file, shapes)

    def lazy(name: str) -> Lazy:
        def read(start: int, stop: int) -> np.ndarray:
            return np.stack([feed(file)[name] for file in files[start:stop]])

        batch = Lazy((len(files), *shapes[name]), read)
        return batch if feeder.layout.has_batch_axis else batch.entry(0)

    origin = str(files[0]) if len(files) == 1 else f"{files[0]} to {files[-1].name}"
    return Item(origin, {name: lazy(name) for name in shapes}, _Samples(files, feeder.processor))


def _mask(crop: Box, size: Size) -> np.ndarray:
    """1 for the pixels whose centres lie in the image, and 0 for padding."""

    def inside(start: float, stop: float, length: int) -> np.ndarray:
        centres = start + (stop - start) * (np.arange(length) + 0.5) / length
        return (centres >= 0) & (centres <= 1)

    left, top, right, bottom = crop
    return np.outer(inside(top, bottom, size.height), inside(left, right, size.width)).astype(np.int64)
