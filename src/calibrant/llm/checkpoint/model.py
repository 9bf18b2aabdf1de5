"""`CheckpointModel`: a causal language model, cut into decoder layers that are loaded and run one at a time.

Tokens *enter* as the hidden states that the first decoder layer reads. The head, with all else that follows the last
decoder layer, counts as one more. All of it is the model's own code: the parts that are not wanted are stood in for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import nn

from calibrant.backends.torch.describe import describe
from calibrant.backends.torch.dispatch import forwards_replaced, tensors_in
from calibrant.backends.torch.layers import is_transposed_linear, output_axis
from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer, find_layers
from calibrant.errors import CalibrantError
from calibrant.llm.checkpoint.anatomy import Anatomy
from calibrant.llm.checkpoint.calls import (
    HIDDEN,
    Handover,
    Interrupt,
    LayerArguments,
    State,
    carried_in,
    marked,
    with_first_output,
)
from calibrant.llm.checkpoint.device import Device, to_host
from calibrant.llm.checkpoint.experts import Expert, Experts, Multiply
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.parameters import Held, Parameters, Read
from calibrant.llm.checkpoint.probe import Probe, Probed
from calibrant.llm.checkpoint.stacks import is_experts, stacks_of
from calibrant.llm.checkpoint.vision import Images, Vision

_PROBE_TOKENS = 8
_final_hidden: ContextVar[torch.Tensor] = ContextVar("the hidden states that this thread turns into logits")


@dataclass(frozen=True, eq=False)
class BatchContext:
    """What the decoder layers need to know of one batch, besides its state."""

    tokens: torch.Tensor
    calls: Sequence[LayerArguments]  # one for each decoder layer

    def has_same_call(self, other: BatchContext, index: int) -> bool:
        """Whether a decoder layer gets the same masks, positions and other tensors for both batches."""
        if self.tokens.shape != other.tokens.shape:
            return False
        own, others = (context.calls[index : index + 1] for context in (self, other))  # the head has none
        tensors, other_tensors = list(tensors_in(own)), list(tensors_in(others))
        is_same_form = carried_in(own) == carried_in(others) and len(tensors) == len(other_tensors)
        return is_same_form and all(map(torch.equal, tensors, other_tensors))


@dataclass(frozen=True, eq=False)
class DecoderLayer:
    """A decoder layer, or all that follows the last, with its weights loaded. It may run on several threads."""

    model: CheckpointModel
    index: int
    forward: Callable[[State, BatchContext], State]  # on tensors; it gives only those that it makes
    handed_on: Collection[str]  # the names in the state that follows it
    example: tuple[State, BatchContext]  # an input of a few tokens

    @property
    def anatomy(self) -> Anatomy:
        return self.model.anatomies[self.index]

    @torch.no_grad()
    def run(self, state: State, context: BatchContext) -> dict[str, np.ndarray]:
        """The next state, in the host's memory as the given one is. The head gives its logits as `HIDDEN`."""
        made = self.forward({name: self.model.device.copy(array) for name, array in state.items()}, context)
        return {name: to_host(made[name]) if name in made else state[name] for name in self.handed_on}


class CheckpointModel:
    """A causal language model whose weights stay on disk until a decoder layer is loaded."""

    def __init__(self, files: CheckpointFiles, device: Device | None = None) -> None:
        self.files = files
        self.device = device or Device.named()
        self.parameters = Parameters(files, self.device)
        self.module = self.parameters.module
        self._vision = Vision(self.parameters, files, self.device)
        self.decoder_layers = _decoder_layers(self.module, self._vision.encoders, files.name)
        names = {part: name for name, part in self.module.named_modules()}
        self.embedding = names[self.module.get_input_embeddings()]
        self.head = names.get(self.module.get_output_embeddings())
        self.layers = {name: part for part, name in names.items() if _is_linear(part) and self.weight_name(name)}
        self.experts = {name: found for part, name in names.items() if (found := self._experts_in(name, part))}
        self._inner = {name: self.parameters.names_in(name) for name in self.decoder_layers}
        self._outer = self.parameters.names_in("").difference(self._vision.parameter_names, *self._inner.values())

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

    def weights_in(self, anatomy: Anatomy) -> list[str]:
        """The checkpoint's names for the matrices of a decoder layer's linear layers and experts."""
        linear = [self.weight_name(name) or "" for group in anatomy.groups for name in group]
        return [*linear, *(matrix for name in anatomy.experts for matrix in self.experts[name].names)]

    @cached_property
    def reached_weights(self) -> Sequence[str]:
        """The matrices that text goes through at most once, decoder layer by decoder layer."""
        return [name for anatomy in self.anatomies for name in self.weights_in(anatomy)]

    def loaded_matrix(self, name: str) -> torch.Tensor:
        """One of those as (outputs, inputs), while its decoder layer is loaded."""
        if name in self._experts_of:
            return self._experts_of[name].matrix(name)
        layer = self.layers[self.layer_of[name].name]
        return layer.weight.movedim(output_axis(layer), 0)

    def stored_matrix(self, name: str) -> torch.Tensor:
        """The same at any time, on the device and in the type that it is stored in."""
        axis = output_axis(self.layers[self.layer_of[name].name]) if name in self.layer_of else 0
        return self.device.tensor(self.files.read(name)).movedim(axis, 0)

    def product(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """A `Multiply` by a `loaded_matrix`, on all cores."""
        return self.device.linear(rows, self.loaded_matrix(name))

    def multiplying(self, anatomies: Sequence[Anatomy], multiply: Multiply) -> AbstractContextManager[None]:
        """Within this context, the linear layers and experts of these decoder layers get their products from there."""

        def run_linear(name: str, layer: Any, given: torch.Tensor) -> torch.Tensor:
            output = multiply(name, given)
            return output if layer.bias is None else output + layer.bias

        def run_experts(experts: Experts, /, *args: Any, **kwargs: Any) -> torch.Tensor:
            return experts.run(multiply, *args, *kwargs.values())

        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for anatomy in anatomies:
            for name in (name for group in anatomy.groups for name in group):
                forwards[self.layers[name]] = partial(run_linear, self.weight_name(name) or "", self.layers[name])
            forwards |= {
                self.experts[name].module: partial(run_experts, self.experts[name]) for name in anatomy.experts
            }
        return forwards_replaced(forwards)

    @cached_property
    def anatomies(self) -> Sequence[Anatomy]:
        """One for each decoder layer. It reads all weights, and refuses a model that cannot be run layer by layer."""
        last = Anatomy([[self.head]] if self.head and self.head in self.layers else [])
        return [*(probed.anatomy for probed in self._probed), last]

    def enter(
        self, batches: Sequence[np.ndarray], read: Read, images: Sequence[Images] = ()
    ) -> Iterator[tuple[State, BatchContext]]:
        """For each batch of tokens with its images, the first decoder layer's input. Exhaust it before other use."""
        handovers = [probed.handover for probed in self._probed]
        with self.parameters.loaded(self._without([self.head], but=self.embedding), read):
            for tokens, seen in zip_longest(batches, images):
                with self._vision.seeing(seen) as arguments:
                    hidden, context = self._enter(self.device.copy(tokens), handovers, arguments)
                yield {HIDDEN: to_host(hidden)}, context

    @contextmanager
    def loaded(self, index: int, read: Read, held: Held | None = None) -> Iterator[DecoderLayer]:
        """Holds the decoder layer's weights for as long as the context lasts."""
        states = [*(probed.state for probed in self._probed), {HIDDEN: self._probed[-1].output}, {HIDDEN: None}]
        example = (states[index], BatchContext(self._probe_tokens, [probed.call for probed in self._probed]))
        handed_on = list(states[index + 1])
        if index < len(self.decoder_layers):
            name, layer_module = list(self.decoder_layers.items())[index]

            def forward(state: State, context: BatchContext) -> State:
                return context.calls[index].run(layer_module, state, self._probed[index].handover.gives)

            with self.parameters.loaded(self._inner[name], read, held):
                yield DecoderLayer(self, index, forward, handed_on, example)
            return

        def give_final_hidden(handover: Handover, /, *args: Any, **kwargs: Any) -> Any:
            return with_first_output(handover.result, _final_hidden.get())

        pairs = zip(self.decoder_layers.values(), self._probed, strict=True)
        stand_ins = {layer_module: partial(give_final_hidden, probed.handover) for layer_module, probed in pairs}
        tables = [name for name, part in self.module.named_modules() if isinstance(part, nn.Embedding)]
        with self.parameters.loaded(self._without(tables, but=self.head), read, held), forwards_replaced(stand_ins):
            yield DecoderLayer(self, index, self._logits, handed_on, example)

    @contextmanager
    def whole(self, left_out: Collection[str] = ()) -> Iterator[Any]:
        """The float module, to be called on one thread. Each call reads each decoder layer when it comes to it.

        `left_out` are parameters that are never loaded.
        """

        def load_and_run(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.parameters.loaded(self._inner[name].difference(left_out), self.files.read):
                return forward(*args, **kwargs)

        loading = {part: partial(load_and_run, name, part.forward) for name, part in self.decoder_layers.items()}
        with self.parameters.loaded(self._outer, self.files.read), forwards_replaced(loading), torch.no_grad():
            yield self.module

    def _experts_in(self, name: str, part: nn.Module) -> Experts | None:
        """Those of this part, if it is a mixture's and the checkpoint has a name for each matrix."""
        if not is_experts(part):
            return None
        is_transposed = bool(part.is_transposed)
        first, down = (self.parameters.stacked_names(f"{name}.{stack}", is_transposed) for stack in stacks_of(part))
        if not first or len(first) != len(down):
            return None
        return Experts(part, [Expert(names, down_name) for names, (down_name,) in zip(first, down, strict=True)])

    @cached_property
    def _experts_of(self) -> Mapping[str, Experts]:
        return {name: experts for experts in self.experts.values() for name in experts.names}

    def _without(self, parts: Sequence[str | None], but: str | None) -> Collection[str]:
        """The parameters outside the decoder layers, less those of some parts that they do not share with another."""
        left_out = {name for part in parts if part for name in self.parameters.names_in(part)}
        shared = self.parameters.names_in(but) if but else left_out
        return self._outer - (left_out - shared)

    def _logits(self, state: State, context: BatchContext) -> State:
        token = _final_hidden.set(state[HIDDEN])
        try:
            return {HIDDEN: self.module(input_ids=context.tokens, use_cache=False, return_dict=True).logits}
        finally:
            _final_hidden.reset(token)

    @torch.no_grad()
    def _enter(
        self, tokens: torch.Tensor, handovers: Sequence[Handover], images: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, BatchContext]:
        """Each decoder layer hands on what it got, so whatever the model does between them shows in the result."""
        calls: list[LayerArguments] = []
        inputs: list[torch.Tensor] = []

        def note_call(*args: Any, **kwargs: Any) -> Any:
            hidden, call = LayerArguments.split(args, kwargs)
            is_changed = bool(images and inputs) and not torch.equal(hidden, inputs[-1])
            calls.append(marked(replace(call, added=hidden - inputs[-1]) if is_changed else call, {}))
            inputs.append(hidden)
            if len(calls) == len(handovers):
                raise Interrupt
            return handovers[len(calls) - 1].imitate(call, hidden.clone() if images else hidden)

        with forwards_replaced(dict.fromkeys(self.decoder_layers.values(), note_call)), suppress(Interrupt):
            self.module(input_ids=tokens, use_cache=False, **images)
        return inputs[0], BatchContext(tokens, calls)

    @property
    def _probe_tokens(self) -> torch.Tensor:
        return torch.linspace(0, self.vocabulary_size - 1, _PROBE_TOKENS + 2)[None, 1:-1].long().to(self.device.place)

    @cached_property
    def _probed(self) -> Sequence[Probed]:
        """Calls the whole model once, and makes sure that running it layer by layer would give the same."""
        tokens = self._probe_tokens
        probe = Probe(self.files.name, self.layers, self.experts)
        with self.whole() as module:
            watched = {
                part: partial(probe.watch, name, part, part.forward) for name, part in self.decoder_layers.items()
            }
            try:
                with forwards_replaced(watched):
                    module(input_ids=tokens, use_cache=False)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # as where the model changes a decoder layer's weights before it calls it
                cause = str(error).strip().splitlines()[0]
                raise self._refusal(f"fails on {self.device.place} with one decoder layer loaded ({cause})") from error
            probed = probe.result()
            if len(probed) == len(self.decoder_layers) and probe.is_chain and self._enters_alike(tokens, probed):
                return probed
        raise self._refusal("changes what one decoder layer passes to the next")

    def _refusal(self, cause: str) -> CalibrantError:
        return CalibrantError(
            f"{type(self.module).__name__} {cause}, so its decoder layers cannot be run one at a time. "
            "Export the model to ONNX, or use calibrant.torch on the whole module."
        )

    def _enters_alike(self, tokens: torch.Tensor, probed: Sequence[Probed]) -> bool:
        """Whether the decoder layers' other arguments are the same when the decoder layers before them do not run."""
        try:
            _, entered = self._enter(tokens, [each.handover for each in probed], {})
        except (AttributeError, TypeError):  # the model computes with what a decoder layer returned
            return False
        really = BatchContext(tokens, [each.call for each in probed])
        return all(really.has_same_call(entered, index) for index in range(len(probed)))


def _is_linear(part: nn.Module) -> bool:
    """Some families have a class of their own. The anatomy holds only those that compute as usual."""
    return isinstance(part, nn.Linear) or is_transposed_linear(part)


def _decoder_layers(module: nn.Module, encoders: Sequence[str], model_name: str) -> Mapping[str, nn.Module]:
    """The members of the list that holds the most parameters, outside the encoders, by name."""
    prefixes = tuple(f"{encoder}." for encoder in encoders)
    sizes = {
        name: sum(parameter.numel() for parameter in part.parameters())
        for name, part in module.named_modules()
        if isinstance(part, nn.ModuleList) and len(part) and not name.startswith(prefixes)
    }
    if not sizes:
        raise CalibrantError(f"{model_name} has no list of decoder layers. Check the number of layers in its config.")
    largest = max(sizes, key=sizes.__getitem__)
    return {f"{largest}.{name}": layer_module for name, layer_module in module.get_submodule(largest).named_children()}
