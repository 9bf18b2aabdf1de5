"""Takes a checkpoint through the walk, layer by layer, and stores each tensor as soon as it is solved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.algorithms.low_bit import round_blocks
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.core.stats import GramStats
from calibrant.data import Batch
from calibrant.flow.spill import Activations, Store
from calibrant.flow.walk import Stream, temporary_store, walk_through
from calibrant.llm.checkpoint.calls import HIDDEN
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel
from calibrant.llm.checkpoint.recording import sections_of
from calibrant.llm.choosing import Mix
from calibrant.llm.container import Container
from calibrant.llm.solving import ForInputs, GroupSolver, naming
from calibrant.llm.texts import images_of, kinds_of, tokens_of
from calibrant.llm.work import WorkFolder
from calibrant.support.progress import track

_VALUES_AT_ONCE = 1 << 24  # of a matrix that is rounded outside the walk
_CUT = "cut"  # names the saved states between two decoder layers


@dataclass(frozen=True)
class Rounder:
    model: CheckpointModel
    container: Container
    mix: Mix
    work: WorkFolder
    for_inputs: ForInputs

    def round_all(self, windows: Sequence[Batch]) -> None:
        """Stores every slot that is not left in float. After a kill, it goes on from the last finished layer."""
        embedding = self.model.weight_name(self.model.embedding)
        formats = self._formats()
        walked = self._walked(formats)
        finished = self.work.shards.types()
        others = [name for name in formats if name not in walked and name not in finished]
        for name in track(others, "Rounding tables", len(others)):
            gram = self.mix.embedding_hessian if name == embedding else None
            self.container.store(self.work.shards, name, self._in_pieces(name, formats[name], gram))
        if walked:
            self._walk(windows, walked)

    def _formats(self) -> dict[str, BlockFormat]:
        formats = {name: self.container.number_format(name, chosen) for name, chosen in self.mix.types.items()}
        return {name: each for name, each in formats.items() if each}

    def _walked(self, formats: Mapping[str, BlockFormat]) -> set[str]:
        """A tied head is rounded as the embedding, which the walk begins with."""
        names = set(formats) - {self.model.weight_name(self.model.embedding)}
        return names.intersection(self.model.reached_weights) if names else set()

    def _in_pieces(self, name: str, block_format: BlockFormat, gram: GramStats | None) -> Iterator[BlockMatrix]:
        device = self.model.device
        slot = self.container.slots[name]
        hessian = Hessian(GramStats(gram.count, device.tensor(gram.gram))) if gram else None
        rows, columns = slot.shape
        step = max(_VALUES_AT_ONCE // columns, 1)
        for start in range(0, rows, step):
            piece = device.copy(slot.in_stored_order(self.container.float_rows(name, slice(start, start + step))))
            with naming(name):
                rounded = round_blocks(piece, block_format, hessian)
            yield rounded.in_numpy()

    def _walk(self, windows: Sequence[Batch], weights: set[str]) -> None:
        model = self.model
        formats = self._formats()
        kinds = kinds_of(windows)
        holds_layers = [not weights.isdisjoint(model.weights_in(anatomy)) for anatomy in model.anatomies]
        depth = max(index for index, holds in enumerate(holds_layers) if holds) + 1
        with temporary_store() as store:
            streams, contexts = self._enter(windows, store)
            first = self._restore(streams)
            for index in track(range(depth), "Rounding decoder layers", depth):
                if index < first:
                    continue
                is_last = index == depth - 1
                with model.loaded(index, model.files.read) as decoder_layer:
                    sections = sections_of(decoder_layer, weights, streams, contexts, to_the_end=not is_last)
                    solver = GroupSolver(decoder_layer, self.container, self.work, formats, kinds, self.for_inputs)
                    walk_through(sections, streams, solver)
                self._save(index + 1, [] if is_last else streams)

    def _enter(self, windows: Sequence[Batch], store: Store) -> tuple[list[Stream], dict[int, BatchContext]]:
        """The quantized model begins with the rounded embedding."""

        def read_rounded(name: str) -> np.ndarray:
            if name in rounded_tables:
                return self.container.restore(self.work.shards, name)
            return self.model.files.read(name)

        rounded_tables = {self.model.weight_name(self.model.embedding)} & set(self._formats())
        tokens = [tokens_of(window) for window in windows]
        images = [images_of(window) for window in windows]
        streams = [Stream(window, Activations(store, {}), Activations(store, {})) for window in windows]
        contexts = {}
        for (state, context), stream in zip(
            self.model.enter(tokens, self.model.files.read, images), streams, strict=True
        ):
            stream.exact.add(HIDDEN, state[HIDDEN])
            contexts[stream.batch.record.position] = context
        for (state, _), stream in zip(self.model.enter(tokens, read_rounded, images), streams, strict=True):
            stream.rounded.add(HIDDEN, state[HIDDEN])
        return streams, contexts

    def _save(self, next_layer: int, streams: Sequence[Stream]) -> None:
        states = {f"{stream}/{name}": live[name] for stream, live in _by_name(streams).items() for name in live}
        self.work.save(_CUT, {"next layer": np.array(next_layer), **states})

    def _restore(self, streams: Sequence[Stream]) -> int:
        """Moves the streams to where the run that is resumed had got, and gives the decoder layer that follows."""
        with self.work.opened(_CUT) as saved:
            if saved is None:
                return 0
            by_name = _by_name(streams)
            for key in saved:
                stream, _, name = key.partition("/")
                if stream in by_name:
                    by_name[stream].add(name, saved[key])
            return int(saved["next layer"])


def _by_name(streams: Sequence[Stream]) -> dict[str, Activations]:
    exact = {f"float {index}": stream.exact for index, stream in enumerate(streams)}
    return exact | {f"rounded {index}": stream.rounded for index, stream in enumerate(streams)}
