"""Takes a checkpoint through the walk, layer by layer, and stores each tensor as soon as it is solved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backends.torch.sections import HIDDEN
from calibrant.core.algorithms.hessian import Hessian
from calibrant.core.network.layers import Layer
from calibrant.core.numerics.blocks import BlockFormat, BlockMatrix
from calibrant.core.stats import GramStats, as_float32
from calibrant.data import Batch
from calibrant.flow.spill import Activations, Store
from calibrant.flow.walk import Stream, temporary_store, walk_through
from calibrant.llm.checkpoint.model import BatchContext, CheckpointModel
from calibrant.llm.checkpoint.recording import sections_of
from calibrant.llm.choosing import Mix
from calibrant.llm.container import Container
from calibrant.llm.solving import GroupSolver, rounded_tensor
from calibrant.llm.texts import tokens_of
from calibrant.llm.work import WorkFolder
from calibrant.support.progress import track

_MEMORY_BUDGET = 1 << 30  # bytes of activations; the rest wait on disk
_VALUES_AT_ONCE = 1 << 24  # of a matrix that is rounded outside the walk
_CUT = "cut"  # names the saved hidden states between two decoder layers


@dataclass(frozen=True)
class Rounder:
    model: CheckpointModel
    container: Container
    mix: Mix
    work: WorkFolder
    smooths: bool  # for a runtime that rounds each layer's input too

    def round_all(self, windows: Sequence[Batch]) -> None:
        """Stores every slot that is not left in float. After a kill, it goes on from the last finished layer."""
        embedding = self.model.weight_name(self.model.embedding)
        formats = self._formats()
        walked = self._walked(formats)
        finished = self.work.shards.types()
        others = [name for name in formats if name not in walked and name not in finished]
        for name in track(others, "Rounding tables and experts", len(others)):
            gram = self.mix.embedding_hessian if name == embedding else None
            self.container.store(self.work.shards, name, self._in_pieces(name, formats[name], gram))
        if walked:
            self._walk(windows, {layer.name: layer for layer in walked.values()})

    def _formats(self) -> dict[str, BlockFormat]:
        options = {name: self.container.slots[name].options[chosen] for name, chosen in self.mix.types.items()}
        return {name: option.format for name, option in options.items() if option.format}

    def _walked(self, formats: Mapping[str, BlockFormat]) -> dict[str, Layer]:
        """By the name of the weight. A tied head is rounded as the embedding, which the walk begins with."""
        names = set(formats) - {self.model.weight_name(self.model.embedding)}
        reached = self.model.reached_weights if names else ()
        return {name: self.model.layer_of[name] for name in reached if name in names}

    def _in_pieces(self, name: str, block_format: BlockFormat, gram: GramStats | None) -> Iterator[BlockMatrix]:
        hessian = Hessian(gram) if gram else None
        rows, columns = self.container.slots[name].shape
        step = max(_VALUES_AT_ONCE // columns, 1)
        for start in range(0, rows, step):
            piece = as_float32(self.model.files.read(name, slice(start, start + step)))
            yield rounded_tensor(name, piece, block_format, hessian)

    def _walk(self, windows: Sequence[Batch], layers: Mapping[str, Layer]) -> None:
        model = self.model
        formats = self._formats()
        holds_layers = [any(name in layers for group in each.groups for name in group) for each in model.anatomies]
        depth = max(index for index, holds in enumerate(holds_layers) if holds) + 1
        with temporary_store(_MEMORY_BUDGET) as store:
            streams, contexts = self._enter(windows, store)
            first = self._restore(streams)
            for index in track(range(depth), "Rounding decoder layers", depth):
                if index < first:
                    continue
                is_last = index == depth - 1
                with model.loaded(index, model.files.read) as decoder_layer:
                    sections = sections_of(decoder_layer, layers, streams, contexts, to_the_end=not is_last)
                    solver = GroupSolver(model, decoder_layer, self.container, self.work.shards, formats, self.smooths)
                    walk_through(model.network, sections, streams, solver)
                self._save(index + 1, [] if is_last else streams)

    def _enter(self, windows: Sequence[Batch], store: Store) -> tuple[list[Stream], dict[int, BatchContext]]:
        """The quantized model begins with the rounded embedding."""

        def read_rounded(name: str) -> np.ndarray:
            if name in rounded_tables:
                return self.container.restore(self.work.shards, name)
            return self.model.files.read(name)

        rounded_tables = {self.model.weight_name(self.model.embedding)} & set(self._formats())
        tokens = [tokens_of(window) for window in windows]
        streams = [Stream(window, Activations(store, {}), Activations(store, {})) for window in windows]
        contexts = {}
        for (hidden, context), stream in zip(self.model.enter(tokens, self.model.files.read), streams, strict=True):
            stream.exact.add(HIDDEN, hidden)
            contexts[stream.batch.record.position] = context
        for (hidden, _), stream in zip(self.model.enter(tokens, read_rounded), streams, strict=True):
            stream.rounded.add(HIDDEN, hidden)
        return streams, contexts

    def _save(self, next_layer: int, streams: Sequence[Stream]) -> None:
        hidden = {name: live[HIDDEN] for name, live in _by_name(streams).items()}
        self.work.save(_CUT, {"next stage": np.array(next_layer), **hidden})

    def _restore(self, streams: Sequence[Stream]) -> int:
        """Moves the streams to where the run that is resumed had got, and gives the decoder layer that follows."""
        with self.work.opened(_CUT) as saved:
            if saved is None:
                return 0
            for name, live in _by_name(streams).items():
                if name in saved:
                    live.add(HIDDEN, saved[name])
            return int(saved["next stage"])


def _by_name(streams: Sequence[Stream]) -> dict[str, Activations]:
    exact = {f"float {index}": stream.exact for index, stream in enumerate(streams)}
    return exact | {f"rounded {index}": stream.rounded for index, stream in enumerate(streams)}
