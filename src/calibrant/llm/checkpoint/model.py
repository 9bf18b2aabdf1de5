"""`CheckpointModel`: a causal language model, cut into decoder layers that are loaded and run one at a time.

Tokens *enter* as the hidden states that the first decoder layer reads. The head, with all else that follows the last
decoder layer, counts as one more. All of it is the model's own code: the parts that are not wanted are stood in for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.describe import describe
from calibrant.backends.torch.dispatch import forwards_replaced, tensors_in
from calibrant.backends.torch.layers import is_transposed_linear
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer, find_layers
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.anatomy import Anatomy, watching
from calibrant.llm.checkpoint.calls import Interrupt, LayerArguments, first_output, with_first_output
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.parameters import Parameters, Read

_PROBE_TOKENS = 8
_final_hidden: ContextVar[torch.Tensor] = ContextVar("the hidden states that this thread turns into logits")


@dataclass(frozen=True, eq=False)
class BatchContext:
    """What the decoder layers need to know of one batch, besides its hidden states."""

    tokens: torch.Tensor
    calls: Sequence[LayerArguments]  # one for each decoder layer

    def has_same_calls(self, other: BatchContext) -> bool:
        """Whether the decoder layers get the same masks, positions and other tensors for both batches."""
        if self.tokens.shape != other.tokens.shape:
            return False
        own, others = (_tensors_of(context.calls) for context in (self, other))
        return len(own) == len(others) and all(map(torch.equal, own, others))


def _tensors_of(calls: Sequence[LayerArguments]) -> list[torch.Tensor]:
    """Each once, although most decoder layers get the same ones."""
    tensors = tensors_in([(call.args, call.kwargs) for call in calls])
    return list({id(tensor): tensor for tensor in tensors}.values())


@dataclass(frozen=True, eq=False)
class DecoderLayer:
    """A decoder layer, or all that follows the last, with its weights loaded. It may run on several threads."""

    module: nn.Module  # the whole model, in which the anatomy's names are found
    anatomy: Anatomy
    forward: Callable[[torch.Tensor, BatchContext], torch.Tensor]
    example: tuple[np.ndarray, BatchContext]  # an input of a few tokens

    @torch.no_grad()
    def run(self, hidden: np.ndarray, context: BatchContext) -> np.ndarray:
        return self.forward(torch.tensor(hidden), context).numpy()


class _Probed(NamedTuple):
    """One decoder layer in a call of the whole model."""

    hidden: torch.Tensor
    call: LayerArguments
    output: torch.Tensor
    form: Any  # of its result, for `with_first_output`
    anatomy: Anatomy


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Batches run side by side instead, so that sums do not depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class CheckpointModel:
    """A causal language model whose weights stay on disk until a decoder layer is loaded."""

    def __init__(self, files: CheckpointFiles) -> None:
        self.files = files
        self.parameters = Parameters(files)
        self.module = self.parameters.module
        self.decoder_layers = _decoder_layers(self.module, files.name)
        names = {part: name for name, part in self.module.named_modules()}
        self.embedding = names[self.module.get_input_embeddings()]
        self.head = names.get(self.module.get_output_embeddings())
        self.layers = {name: part for part, name in names.items() if _is_linear(part) and self.weight_name(name)}
        self._inner = {name: self.parameters.names_in(name) for name in self.decoder_layers}
        self._outer = self.parameters.names_in("").difference(*self._inner.values())

    @property
    def depth(self) -> int:
        return len(self.decoder_layers) + 1

    @property
    def vocabulary_size(self) -> int:
        return len(self.module.get_input_embeddings().weight)

    def weight_name(self, part: str) -> str | None:
        """The checkpoint's name for the weight of a layer, a norm or the embedding."""
        return self.parameters.stored_name(f"{part}.weight")

    def bias_name(self, part: str) -> str | None:
        """The same for its bias, if it has one."""
        return self.parameters.stored_name(f"{part}.bias")

    @cached_property
    def network(self) -> Network:
        """The linear layers. A layer's matrix can be read while its decoder layer is loaded."""
        return describe(self.layers, "")

    @cached_property
    def layer_of(self) -> Mapping[str, Layer]:
        """The same layers, by the checkpoint's name for their weight."""
        return {self.weight_name(layer.name) or "": layer for layer in find_layers(self.network)}

    @cached_property
    def reached_weights(self) -> Sequence[str]:
        """The weights of the layers that text goes through exactly once, in running order."""
        layers = [name for anatomy in self.anatomies for group in anatomy.groups for name in group]
        return [self.weight_name(name) or "" for name in layers]

    def check(self) -> None:
        """Raise if the model gives NaN, or cannot be run layer by layer. The first call reads all weights."""
        _ = self._probed

    @cached_property
    def anatomies(self) -> Sequence[Anatomy]:
        """One for each decoder layer."""
        last = Anatomy([[self.head]] if self.head and self.head in self.layers else [])
        return [*(probed.anatomy for probed in self._probed), last]

    def enter(self, batches: Sequence[np.ndarray], read: Read) -> Iterator[tuple[np.ndarray, BatchContext]]:
        """For each batch of tokens, the input of the first decoder layer. Exhaust it before any other use."""
        forms = [probed.form for probed in self._probed]
        with self.parameters.loaded(self._without(self.head, but=self.embedding), read):
            for tokens in batches:
                hidden, context = self._enter(torch.tensor(tokens), forms)
                yield hidden.numpy(), context

    @contextmanager
    def loaded(self, index: int, read: Read) -> Iterator[DecoderLayer]:
        """Holds the decoder layer's weights for as long as the context lasts."""
        anatomy = self.anatomies[index]
        inputs = [*(probed.hidden for probed in self._probed), self._probed[-1].output]
        example = (inputs[index].numpy(), BatchContext(self._probe_tokens, [probed.call for probed in self._probed]))
        if index < len(self.decoder_layers):
            name, layer_module = list(self.decoder_layers.items())[index]
            with self.parameters.loaded(self._inner[name], read):
                yield DecoderLayer(
                    self.module,
                    anatomy,
                    lambda hidden, context: context.calls[index].run(layer_module, hidden),
                    example,
                )
            return

        def give_final_hidden(form: Any, /, *args: Any, **kwargs: Any) -> Any:
            return with_first_output(form, _final_hidden.get())

        pairs = zip(self.decoder_layers.values(), self._probed, strict=True)
        stand_ins = {layer_module: partial(give_final_hidden, probed.form) for layer_module, probed in pairs}
        with self.parameters.loaded(self._without(self.embedding, but=self.head), read), forwards_replaced(stand_ins):
            yield DecoderLayer(self.module, anatomy, self._logits, example)

    @contextmanager
    def whole(self, resident_bytes: int = 0) -> Iterator[Any]:
        """The float module, ready to be called on one thread. Layers beyond these bytes are read for each call."""

        def load_and_run(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.parameters.loaded(self._inner[name], self.files.read):
                return forward(*args, **kwargs)

        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(self.parameters.loaded(self._outer, self.files.read))
            for name, layer_module in self.decoder_layers.items():
                resident_bytes -= sum(parameter.nbytes for parameter in layer_module.parameters())
                if resident_bytes >= 0:
                    stack.enter_context(self.parameters.loaded(self._inner[name], self.files.read))
                else:
                    stack.enter_context(
                        forwards_replaced({layer_module: partial(load_and_run, name, layer_module.forward)})
                    )
            yield self.module

    def _without(self, part: str | None, but: str | None) -> Collection[str]:
        """The parameters outside the decoder layers, less those of one part that it does not share with another."""
        left_out = self.parameters.names_in(part) if part else set()
        shared = self.parameters.names_in(but) if but else left_out
        return self._outer - (left_out - shared)

    def _logits(self, hidden: torch.Tensor, context: BatchContext) -> torch.Tensor:
        token = _final_hidden.set(hidden)
        try:
            return self.module(input_ids=context.tokens, use_cache=False, return_dict=True).logits
        finally:
            _final_hidden.reset(token)

    @torch.no_grad()
    def _enter(self, tokens: torch.Tensor, forms: Sequence[Any]) -> tuple[torch.Tensor, BatchContext]:
        """Each decoder layer hands on what it got, so whatever the model does between them shows in the result."""
        calls: list[LayerArguments] = []
        inputs: list[torch.Tensor] = []

        def note_call(*args: Any, **kwargs: Any) -> Any:
            hidden, call = LayerArguments.split(args, kwargs)
            inputs.append(hidden)
            calls.append(call)
            if len(calls) == len(forms):
                raise Interrupt
            return with_first_output(forms[len(calls) - 1], hidden)

        with forwards_replaced(dict.fromkeys(self.decoder_layers.values(), note_call)), suppress(Interrupt):
            self.module(input_ids=tokens, use_cache=False)
        return inputs[0], BatchContext(tokens, calls)

    @property
    def _probe_tokens(self) -> torch.Tensor:
        return torch.linspace(0, self.vocabulary_size - 1, _PROBE_TOKENS + 2)[None, 1:-1].long()

    @cached_property
    def _probed(self) -> Sequence[_Probed]:
        """Calls the whole model once, and makes sure that running it layer by layer would give the same."""
        tokens = self._probe_tokens
        probed: list[_Probed] = []

        def watch(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            hidden, call = LayerArguments.split(args, kwargs)
            given = hidden.clone()
            with watching(self.decoder_layers[name], name, self.layers) as anatomy:
                result = forward(*args, **kwargs)
            output = first_output(result).clone()
            if not math.isfinite(output.abs().max()):
                raise CalibrantError(
                    f"{name} of {self.files.name} gives NaN or infinity. Check that its weights are not damaged."
                )
            probed.append(_Probed(given, call, output, with_first_output(result, None), anatomy()))
            return result

        with self.whole() as module:
            with forwards_replaced(
                {
                    layer_module: partial(watch, name, layer_module.forward)
                    for name, layer_module in self.decoder_layers.items()
                }
            ):
                module(input_ids=tokens, use_cache=False)
            is_chain = len(probed) == len(self.decoder_layers) and _is_chain(probed)
            # The decoder layers' other arguments must be the same when the decoder layers before them do not run.
            really = BatchContext(tokens, [each.call for each in probed])
            if is_chain and really.has_same_calls(self._enter(tokens, [each.form for each in probed])[1]):
                return probed
        raise CalibrantError(
            f"The decoder layers of {type(self.module).__name__} pass each other more than hidden states, so they "
            "cannot be run one at a time. Export the model to ONNX, or use calibrant.torch on the whole module."
        )


def _is_linear(part: nn.Module) -> bool:
    """Some families have a class of their own. The anatomy holds only those that compute as usual."""
    return isinstance(part, nn.Linear) or is_transposed_linear(part)


def _decoder_layers(module: nn.Module, model_name: str) -> Mapping[str, nn.Module]:
    """The members of the list that holds the most parameters, by name."""
    sizes = {
        name: sum(parameter.numel() for parameter in part.parameters())
        for name, part in module.named_modules()
        if isinstance(part, nn.ModuleList) and len(part)
    }
    if not sizes:
        raise CalibrantError(f"{model_name} has no list of decoder layers. Check the number of layers in its config.")
    largest = max(sizes, key=sizes.__getitem__)
    return {f"{largest}.{name}": layer_module for name, layer_module in module.get_submodule(largest).named_children()}


def _is_chain(probed: Sequence[_Probed]) -> bool:
    """Whether each decoder layer reads just what the one before it gave."""
    return all(torch.equal(before.output, after.hidden) for before, after in pairwise(probed))
