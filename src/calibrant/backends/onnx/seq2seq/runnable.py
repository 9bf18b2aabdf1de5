"""`Seq2SeqRunnable`: an encoder with its decoder as verification sees it. One run generates the texts of one batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from calibrant.backends.model import Providers
from calibrant.backends.onnx.backend import ONNX
from calibrant.backends.onnx.load import LoadedModel
from calibrant.backends.onnx.normalize import flattened
from calibrant.backends.onnx.seq2seq.generating import NO_TOKEN, Generator
from calibrant.backends.onnx.seq2seq.joining import DECODER, ENCODER, describe_joined, joined
from calibrant.backends.onnx.seq2seq.stored import Seq2Seq
from calibrant.core.network.graph import Network
from calibrant.data import Batch, Feed
from calibrant.data.tokenizer import Tokenizer
from calibrant.evaluate.kernels import Audit, WeightAccount
from calibrant.evaluate.runnable import Run, Runnable, Runtime
from calibrant.evaluate.tasks.texts import LOGITS, TEXT, TOKENS
from calibrant.graph.planning.target import Target
from calibrant.hub import GraphRole

# The logits of this many steps of each text are compared. More see longer caches, at a vocabulary of floats each.
_COMPARED_STEPS = 64
_PREFIXES = {
    GraphRole.ENCODER: ENCODER,
    GraphRole.DECODER: DECODER,
    GraphRole.DECODER_MERGED: DECODER,
    GraphRole.DECODER_WITH_PAST: "decoder_with_past:",
}


def joined_as_stored(seq2seq: Seq2Seq) -> LoadedModel:
    """The joined graph of the files as they are, which may be quantized."""
    encoder = flattened(seq2seq.graphs[GraphRole.ENCODER].model)
    decoder = flattened(seq2seq.graphs[seq2seq.first_step].model)
    return LoadedModel(joined(encoder, decoder), seq2seq.name)


@dataclass(frozen=True, eq=False)
class Seq2SeqRunnable:
    """`evaluate.runnable.Runnable` describes its methods, and `tasks.texts` its outputs."""

    seq2seq: Seq2Seq
    target: Target | None
    providers: Providers

    @property
    def runtime(self) -> Runtime:
        return self._runnable(self.seq2seq.graphs[GraphRole.ENCODER]).runtime

    @property
    def name(self) -> str:
        return self.seq2seq.name

    @property
    def size(self) -> int:
        return self.seq2seq.size

    @cached_property
    def network(self) -> Network:
        return replace(describe_joined(joined_as_stored(self.seq2seq).model), outputs=(TEXT, LOGITS))

    @property
    def metadata(self) -> Mapping[str, str]:
        return {}

    def start(self) -> Run:
        tokenizer = Tokenizer(self.seq2seq.tokenizer)
        return partial(_run, Generator(self.seq2seq, lambda graph: self._runnable(graph).start()), tokenizer)

    def tensors(self, batch: Batch, names: Collection[str]) -> Mapping[str, np.ndarray]:
        return {}  # its outputs come from generating, and not from one run of a graph

    def kernels(self, reasons: Mapping[str, str], batch: Batch | None) -> Audit:
        """Of every file, with the reasons that each was written with. The multiply-adds depend on the text."""
        audits = []
        for role, graph in self.seq2seq.graphs.items():
            audit = self._runnable(graph).kernels(self.seq2seq.reasons.get(role, {}), None)
            audits.append(_with_prefix(audit, _PREFIXES[role]))
        return replace(
            audits[0],
            kernels=[kernel for audit in audits for kernel in audit.kernels],
            weights=_summed([audit.weights for audit in audits]),
            warnings=[warning for audit in audits for warning in audit.warnings],
        )

    def _runnable(self, graph: LoadedModel) -> Runnable:
        return ONNX.runnable(graph, self.target, self.providers)


def _run(generator: Generator, tokenizer: Tokenizer, feed: Feed, origin: str) -> dict[str, Any]:
    encoded = generator.encode(feed, origin)
    own = generator.generate(encoded, _COMPARED_STEPS)
    compared = feed.get(TOKENS, own.tokens)[:, : 1 + _COMPARED_STEPS]
    steps = own.logits
    if not np.array_equal(compared, own.tokens[:, : 1 + _COMPARED_STEPS]):
        steps = generator.follow(encoded, compared)
    texts = [tokenizer.decode(row[row != NO_TOKEN].tolist()).strip() for row in own.tokens]
    logits = np.concatenate([step[tokens != NO_TOKEN] for step, tokens in zip(steps, compared.T[1:], strict=True)])
    return {TEXT: np.array(texts, object), TOKENS: own.tokens, LOGITS: logits}


def _with_prefix(audit: Audit, prefix: str) -> Audit:
    kernels = [replace(kernel, name=prefix + kernel.name) for kernel in audit.kernels]
    in_float = [replace(each, name=prefix + each.name, node=prefix + each.node) for each in audit.weights.in_float]
    return replace(audit, kernels=kernels, weights=replace(audit.weights, in_float=in_float))


def _summed(accounts: Sequence[WeightAccount]) -> WeightAccount:
    """The share of the multiply-adds is known only where it is the same in all files."""
    total = sum(account.bytes for account in accounts)
    in_float = [weight for account in accounts for weight in account.in_float]
    shares = {account.integer_multiply_adds_share for account in accounts}
    return WeightAccount(
        bytes=total,
        integer_bytes_share=1 - sum(weight.bytes for weight in in_float) / total if total else None,
        integer_multiply_adds_share=shares.pop() if len(shares) == 1 else None,
        in_float=sorted(in_float, key=lambda weight: -weight.bytes),
    )
