"""`Seq2SeqModel`: the joined graph as the jobs see it. It takes the encoder's batches, and adds the decoder's."""

from __future__ import annotations

import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NoReturn

import numpy as np
import xxhash

from calibrant.backends.model import Providers
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.model import OnnxModel
from calibrant.backends.onnx.observe import OnnxObserver
from calibrant.backends.onnx.prepare import prepare
from calibrant.backends.onnx.seq2seq.carrying import Counterparts, encoder_plan
from calibrant.backends.onnx.seq2seq.generating import NO_TOKEN, Generator
from calibrant.backends.onnx.seq2seq.joining import describe_joined, joined, joined_feed
from calibrant.backends.onnx.seq2seq.stored import Seq2Seq
from calibrant.backends.onnx.session import Session
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.stats import Collector
from calibrant.data import Batch, Feed, InputSpec
from calibrant.errors import CalibrantError
from calibrant.evaluate.runnable import Run
from calibrant.flow.spill import Live
from calibrant.flow.walk import Section, SectionRunner
from calibrant.graph.planning.needs import Needs
from calibrant.graph.planning.plan import Plan
from calibrant.graph.planning.target import Target
from calibrant.hub import GraphRole

Complete = Callable[[Feed, str], Feed]
"""From the encoder's feed to the joined graph's. The text names the batch in errors."""


Texts = dict[int, np.ndarray]
"""The tokens that the float model has generated, by a digest of the sample that they answer."""


def completer(seq2seq: Seq2Seq, providers: Providers, texts: Texts) -> Complete:
    """Adds the model's own texts, and generates those not in `texts` yet. It uses one thread for a batch."""
    generator = Generator(seq2seq, lambda graph: _loaded_on_use(graph, providers))

    def complete(feed: Feed, origin: str) -> Feed:
        encoded = generator.encode(feed, origin)
        keys = [_digest_of_sample(feed, row) for row in range(len(encoded.states))]
        if not all(key in texts for key in keys):
            for key, tokens in zip(keys, generator.checked_texts(encoded), strict=True):
                texts.setdefault(key, tokens[tokens != NO_TOKEN])
        length = max(len(texts[key]) for key in keys)
        padded = [np.pad(texts[key], (0, length - len(texts[key])), constant_values=NO_TOKEN) for key in keys]
        return joined_feed(feed, generator.all_steps_at_once(encoded, np.stack(padded)))

    return complete


def _loaded_on_use(graph: LoadedModel, providers: Providers) -> Run:
    """Where all texts are known, the decoder is never loaded."""
    session = cache(lambda: Session.of(graph.model, graph.name, providers=providers, threads=1))
    loading = threading.Lock()

    def run(feed: Feed, origin: str) -> Mapping[str, Any]:
        with loading:
            loaded = session()
        return loaded.run(feed, origin)

    return run


def _digest_of_sample(feed: Feed, row: int) -> int:
    rows = (array[row : row + 1] if array.ndim else array for array in feed.values())
    return xxhash.xxh3_128_intdigest(b"".join(each.tobytes() for each in rows))


@dataclass(frozen=True, eq=False)
class Seq2SeqModel:
    """`backends.model.Prepared` describes its methods."""

    loaded: Seq2Seq
    graphs: Mapping[GraphRole, OnnxModel]
    whole: OnnxModel  # the joined graph
    folded_away: frozenset[str] = frozenset()
    texts: Texts = field(default_factory=dict)

    @classmethod
    def of(cls, seq2seq: Seq2Seq, providers: Providers) -> Seq2SeqModel:
        graphs = {role: prepare(graph, providers) for role, graph in seq2seq.graphs.items()}
        encoder = graphs[GraphRole.ENCODER]
        decoder = graphs[seq2seq.first_step]
        model = joined(encoder.ir_model, decoder.ir_model)
        fingerprint = xxhash.xxh3_128_hexdigest(f"{encoder.network.fingerprint} {decoder.network.fingerprint}".encode())
        whole = OnnxModel(LoadedModel(model, seq2seq.name), model, describe_joined(model, fingerprint), providers)
        return cls(seq2seq, graphs, whole)

    @property
    def name(self) -> str:
        return self.loaded.name

    @property
    def network(self) -> Network:
        return self.whole.network

    @property
    def inputs(self) -> Sequence[InputSpec]:
        return self.loaded.specs

    @contextmanager
    def observer(self, needs: Needs) -> Iterator[_GeneratingObserver]:
        with self.whole.observer(needs) as observer:
            yield _GeneratingObserver(observer, completer(self.loaded, self.whole.providers, self.texts))

    def sections(self, layers: Sequence[Layer], batches: Sequence[Batch]) -> Iterator[Section]:
        complete = completer(self.loaded, self.whole.providers, self.texts)
        feeds = {batch.record.position: complete(batch.feed, batch.record.origin) for batch in batches}
        del complete  # the walk holds one section's weights at a time
        for section in self.whole.sections(layers, batches):
            yield _FedSection(section, feeds)

    def write(self, plan: Plan, target: Target) -> Seq2Seq:
        plans = {GraphRole.ENCODER: encoder_plan(plan)} | {
            role: counterparts.plan(plan) for role, counterparts in self._counterparts.items()
        }
        if (
            GraphRole.DECODER_WITH_PAST in plans
        ):  # the rescaled tensors have other names there, and no report shows them
            plans[GraphRole.DECODER_WITH_PAST] = replace(plans[GraphRole.DECODER_WITH_PAST], rescalings=[])
        graphs = {}
        reasons = {}
        for role, its_plan in plans.items():
            graphs[role] = replace(self.graphs[role].write(its_plan, target), name=f"the quantized {role}")
            reasons[role] = {layer.name: layer.reason for layer in its_plan.layers if layer.mode.has_float_input}
        return replace(self.loaded, name="the quantized model", graphs=graphs, reasons=reasons)

    @cached_property
    def _counterparts(self) -> dict[GraphRole, Counterparts]:
        decoders = {role: graph for role, graph in self.graphs.items() if role is not GraphRole.ENCODER}
        return {role: Counterparts(self.network, graph.network, graph.name) for role, graph in decoders.items()}


@dataclass(frozen=True)
class _GeneratingObserver:
    """An `OnnxObserver` and a `Tracer`. A batch's text is generated when its turn comes."""

    observer: OnnxObserver
    complete: Complete

    def __reduce__(self) -> NoReturn:
        raise CalibrantError(
            "An encoder with its decoder is not sent to an executor's workers. Leave out the executor, or run "
            "`calibrant calibrate --shard` on each machine and merge the statistics."
        )

    def observe(self, batch: Batch, collector: Collector) -> None:
        self.observer.observe(replace(batch, feed=self.complete(batch.feed, batch.record.origin)), collector)

    def trace(self, feed: Feed, origin: str) -> Mapping[str, np.ndarray]:
        return self.observer.trace(self.complete(feed, origin), origin)


@dataclass(frozen=True)
class _FedSection:
    """A section that can also read the decoder's inputs. The joined graph's feeds go by the position of their batch."""

    section: Section
    feeds: Mapping[int, Feed]

    @property
    def next_layers(self) -> Sequence[Layer]:
        return self.section.next_layers

    @property
    def kept(self) -> Collection[str]:
        return self.section.kept

    @contextmanager
    def load(self, rounded: Mapping[str, np.ndarray]) -> Iterator[_FedRunner]:
        with self.section.load(rounded) as runner:
            yield _FedRunner(runner, self.feeds)


@dataclass(frozen=True)
class _FedRunner:
    runner: SectionRunner
    feeds: Mapping[int, Feed]

    def run_float(self, live: Live, batch: Batch) -> Live:
        return self.runner.run_float(self._with_feed(live, batch), batch)

    def run_rounded(self, live: Live, batch: Batch) -> Live:
        return self.runner.run_rounded(self._with_feed(live, batch), batch)

    def _with_feed(self, live: Live, batch: Batch) -> Live:
        return ChainMap(self.feeds[batch.record.position], live)  # type: ignore[arg-type]
