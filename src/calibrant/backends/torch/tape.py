"""`Tape`: the operators that one call of a module ran, recorded so that they can be run again piece by piece.

A module's `forward` is arbitrary Python, which cannot be stopped and resumed. Its tape can, and it shows exactly which
values later operators still need. A *value* is the content of one tensor storage:

- A tensor is a `Ref`: a shape and strides over a value. So views need no step of their own.
- An operator that overwrites a storage makes a new value. So no value ever changes.
- Whatever the module *decided* is a constant: its Python branches, and the indices, masks and random numbers that it
  computed. So a tape that is run with other weights keeps its path and its shapes.
- The exception is a router whose experts are one call: no shape depends on its decisions, so they are made again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import nn

from calibrant.backends.torch.dispatch import Intercepting, forwards_replaced, overwritten, tensors_in
from calibrant.backends.torch.nested import leaves, map_leaves

Storage = torch.UntypedStorage
_ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


class Ref(NamedTuple):
    """A tensor, as a way to read a value."""

    value: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def over(self, storage: Storage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """A call of one of PyTorch's operators."""

    operator: Any
    args: Sequence[Any]  # with a `Ref` for each tensor
    kwargs: Mapping[str, Any]
    results: Mapping[int, Ref]  # the new tensors, by their position among those that it returns
    overwrites: Mapping[str, str]  # each value that it changes in place, and the value that results

    @property
    def reads(self) -> list[str]:
        return [leaf.value for _, leaf in leaves((self.args, self.kwargs), is_leaf=is_ref) if is_ref(leaf)]

    @property
    def writes(self) -> list[str]:
        return [*(result.value for result in self.results.values()), *self.overwrites.values()]


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A call of a layer whose weights can be exchanged: a linear one, or all experts of a mixture."""

    layer: str
    input: Ref
    routing: tuple[Ref, ...]  # the further tensors that experts get
    result: Ref
    input_norm: float  # by which to tell that the tape gives the layer what the module gave it

    @property
    def reads(self) -> list[str]:
        return [self.input.value, *(ref.value for ref in self.routing)]

    @property
    def writes(self) -> list[str]:
        return [self.result.value]


class Residual(NamedTuple):
    """The tensor that a layer's output is added to, after the output is multiplied by a factor."""

    tensor: Ref
    factor: float


@dataclass(frozen=True, eq=False)
class Tape:
    """The recorded steps of one call that lead to one of the layers, or to the output."""

    position: int  # of the batch that it was recorded on
    steps: Sequence[OperatorCall | LayerCall]
    constants: Mapping[str, Storage]
    residuals: Mapping[str, Residual]  # by layer
    weight_is_read: frozenset[str]  # the layers whose weight is also used outside their own calls
    inputs: Mapping[str, torch.device]  # the values that the walk gives it, and where they belong
    outputs: Mapping[str, Ref]  # that the walk goes on from, by the names under which it holds them
    is_general: bool  # the call decided nothing by its values, so the tape serves any input of that shape

    def calls(self) -> Iterator[LayerCall]:
        return (step for step in self.steps if isinstance(step, LayerCall))


def is_ref(value: Any) -> bool:
    return isinstance(value, Ref)


def norm_of(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float()))


def record(
    call: Callable[[], Any], layers: Mapping[str, nn.Module], position: int, live: Mapping[str, torch.Tensor]
) -> Tape:
    """Record one call of a model. The names of the tape's values are unlike those of any other batch's.

    Args:
        call: Runs the model on a batch.
        layers: The layers whose weights can be exchanged, by name.
        position: That of the batch.
        live: Inputs that the walk holds under these names, if this is one piece of a larger model. The tape then
            also leads to the tensors that the call returns, by name.
    """
    recorder = _Recorder(position, layers, live)
    forwards = {layer: partial(recorder.call_layer, name, layer.forward) for name, layer in layers.items()}
    with forwards_replaced(forwards), Intercepting(recorder.run_operator):
        output = call()
    return recorder.tape(output if live else {})


class _Recorder:
    def __init__(self, position: int, layers: Mapping[str, nn.Module], live: Mapping[str, torch.Tensor]) -> None:
        self._position = position
        self._live = live
        self._names = (f"batch {position}, value {number}" for number in count())
        self._value_in = WeakKeyDictionary({tensor.untyped_storage(): name for name, tensor in live.items()})
        self._decisions: set[str] = set()  # the integers and booleans that were computed from floats
        self._is_general = True
        self._constants: dict[str, Storage] = {}
        self._steps: list[OperatorCall | LayerCall] = []
        linear = {name: layer for name, layer in layers.items() if hasattr(layer, "weight")}
        self._weights = {name: layer.get_parameter("weight").untyped_storage() for name, layer in linear.items()}
        self._is_in_layer = False

    def call_layer(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        given, *routing = tensors_in((args, kwargs))
        if not _is_plain(given):
            return forward(*args, **kwargs)
        self._is_in_layer = True
        try:
            output = forward(*args, **kwargs)
            self._rename(output)
            routing_refs = tuple(map(self._ref, routing))
            self._steps.append(LayerCall(name, self._ref(given), routing_refs, self._ref(output), norm_of(given)))
        finally:
            self._is_in_layer = False
        return output

    def run_operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tags = getattr(operator, "tags", ())
        if self._is_in_layer or torch.Tag.inplace_view in tags:
            return operator(*args, **kwargs)
        given = list(tensors_in((args, kwargs)))
        recorded_args, recorded_kwargs = map_leaves(self._recorded, (args, kwargs))
        changed = {
            self._ref(tensor).value: tensor for tensor in overwritten(operator, args, kwargs) if _is_plain(tensor)
        }
        for value in changed.keys() & self._constants.keys():
            self._constants[value] = self._constants[value].clone()

        returned = operator(*args, **kwargs)

        overwrites = {value: self._rename(tensor) for value, tensor in changed.items()}
        made = list(changed.values())
        results = {}
        for position, tensor in enumerate(tensors_in(returned)):
            if _is_plain(tensor) and tensor.untyped_storage() not in self._value_in:
                self._rename(tensor)
                results[position] = self._ref(tensor)
                made.append(tensor)
        # Attention is tagged as random for the sake of its dropout, which eval mode turns off.
        is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in operator.name()
        reads_floats = any(map(_is_real_or_complex, given))
        for tensor in made:
            is_decision = reads_floats and not _is_real_or_complex(tensor)
            if is_random or is_decision:
                self._constants[self._ref(tensor).value] = tensor.untyped_storage()
            if is_random:
                self._is_general = False
            elif is_decision:
                self._decisions.add(self._ref(tensor).value)
        if reads_floats and isinstance(returned, bool | int | float):
            self._is_general = False
        self._steps.append(OperatorCall(operator, recorded_args, recorded_kwargs, results, overwrites))
        return returned

    def tape(self, returned: Mapping[str, torch.Tensor]) -> Tape:
        outputs = {name: self._ref(tensor) for name, tensor in returned.items()}
        for value in self._routers_decisions():
            self._decisions.remove(value)
            del self._constants[value]
        needed = {output.value for output in outputs.values()}
        steps = []
        for step in reversed(self._steps):
            is_needed = any(value in needed and value not in self._constants for value in step.writes)
            if is_needed or isinstance(step, LayerCall):
                steps.append(step)
                needed.update(step.reads)
        steps.reverse()
        residuals = self._residuals()
        needed.update(residual.tensor.value for residual in residuals.values())
        constants = {value: storage for value, storage in self._constants.items() if value in needed}
        available = constants.keys() | self._live.keys() | {value for step in steps for value in step.writes}
        return Tape(
            self._position,
            steps,
            constants,
            {layer: residual for layer, residual in residuals.items() if residual.tensor.value in available},
            frozenset(layer for layer, storage in self._weights.items() if storage in self._value_in),
            {name: tensor.device for name, tensor in self._live.items()},
            outputs,
            self._is_general and not self._decisions,
        )

    def _routers_decisions(self) -> set[str]:
        """The decisions that lead to a call of experts. None, if Python or a shape may depend on any decision."""
        if any(isinstance(step, OperatorCall) and _shows_values(step) for step in self._steps):
            return set()
        leading = {ref.value for step in self._steps if isinstance(step, LayerCall) for ref in step.routing}
        for step in reversed(self._steps):
            if not leading.isdisjoint(step.writes):
                leading.update(step.reads)
        return leading & self._decisions

    def _residuals(self) -> dict[str, Residual]:
        """For each layer whose output is only added to a tensor that is older than its call, that tensor."""
        consumers: dict[str, list[OperatorCall | LayerCall]] = {}
        made_at: dict[str, int] = {}
        for index, step in enumerate(self._steps):
            made_at |= dict.fromkeys(step.writes, index)
            for value in step.reads if step.writes else ():  # a step that writes nothing makes a view
                consumers.setdefault(value, []).append(step)

        def only_consumer(output: Ref) -> OperatorCall | None:
            steps = consumers.get(output.value, [])
            is_plain = len(steps) == 1 and isinstance(steps[0], OperatorCall) and not steps[0].kwargs
            return cast(OperatorCall, steps[0]) if is_plain else None

        residuals = {}
        for index, call in enumerate(self._steps):
            if not isinstance(call, LayerCall):
                continue
            output, factor = call.result, 1.0
            after = only_consumer(output)
            if after and _multiplies_by_number(after) and _has_rows_of(after.args[0], output):
                output, factor = after.results[0], after.args[1]
                after = only_consumer(output)
            if after and after.operator in _ADDITIONS and all(map(is_ref, after.args)):
                own, other = after.args if after.args[0].value == output.value else after.args[::-1]
                if _has_rows_of(own, output) and other.shape == own.shape and made_at.get(other.value, -1) < index:
                    residuals[call.layer] = Residual(other, factor)
        return residuals

    def _recorded(self, name: str, argument: Any) -> Any:
        return self._ref(argument) if isinstance(argument, torch.Tensor) and _is_plain(argument) else argument

    def _ref(self, tensor: torch.Tensor) -> Ref:
        storage = tensor.untyped_storage()
        if storage not in self._value_in:  # no step made it: a weight, an input, or what came from NumPy
            self._constants[self._rename(tensor)] = storage
        offset = int(tensor.storage_offset())
        return Ref(self._value_in[storage], tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _rename(self, tensor: torch.Tensor) -> str:
        """Note that a tensor's storage holds a new value."""
        name = next(self._names)
        self._value_in[tensor.untyped_storage()] = name
        return name


def _multiplies_by_number(step: OperatorCall) -> bool:
    return step.operator is torch.ops.aten.mul.Tensor and isinstance(step.args[1], int | float) and step.args[1] != 0


def _has_rows_of(view: Ref, tensor: Ref) -> bool:
    """Whether a view of a tensor's value is that tensor, but for how its rows are nested."""
    is_same_size = view.shape[-1:] == tensor.shape[-1:] and math.prod(view.shape) == math.prod(tensor.shape)
    return view == tensor or (is_same_size and _is_contiguous(view) and _is_contiguous(tensor))


def _is_contiguous(ref: Ref) -> bool:
    return torch.empty_strided(ref.shape, ref.strides, device="meta").is_contiguous()


def _shows_values(step: OperatorCall) -> bool:
    """Whether the operator hands a tensor's values to Python, or gives a shape that depends on them."""
    if step.operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in filter(is_ref, step.args[1]))
    tags = getattr(step.operator, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a `Ref` can stand for it. Any other tensor, such as a sparse one, stays on the tape as it is."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and type(tensor) in (torch.Tensor, nn.Parameter) and not is_special


def _is_real_or_complex(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
