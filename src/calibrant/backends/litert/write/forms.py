"""`Forms`: the tensors that hold one activation, in float or on a grid, and the operators that convert between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from calibrant.backends.litert.editing import LiteRtEditor
from calibrant.backends.litert.graph import FLOAT, Quantization, Tensor
from calibrant.core.numerics import Grid

Form = Grid | None  # None stands for float32


def same_form(first: Form, second: Form) -> bool:
    return _key(first) == _key(second)


class Forms:
    """Of one subgraph. An activation keeps its name in the form that is computed, or that the subgraph gives out.

    Any other form has its type after that name, as in "x_int8".
    """

    def __init__(self, editor: LiteRtEditor, outputs: Mapping[str, Form]) -> None:
        self._editor = editor
        self._outputs = outputs  # the subgraph's, with the form that each is to have
        self._computed: dict[str, str] = {}  # by activation, the tensor that its producer writes
        self._converted: dict[tuple[str, object], str] = {}

    def define(self, name: str, form: Form, is_input: bool = False) -> str:
        """The tensor that an activation is to be written to."""
        original = self._editor.tensors[name]
        if is_input or same_form(form, self._outputs.get(name, form)):
            tensor = self._under_its_name(original, form)
        else:
            tensor = self._beside(original, form)
        self._computed[name] = self._editor.put(tensor)
        self._converted[tensor.name, _key(form)] = tensor.name
        return tensor.name

    def computed(self, name: str) -> str:
        """The tensor that an activation was written to. A constant, or a tensor of another type, is just itself."""
        return self._computed.get(name, name)

    def form_of(self, tensor: str) -> Form:
        return self._editor.tensors[tensor].grid

    def converted(self, tensor: str, form: Form) -> str:
        """A tensor with the same values in this form."""
        source = self._editor.tensors[tensor]
        if same_form(source.grid, form):
            return tensor
        if (tensor, _key(form)) not in self._converted:
            self._converted[tensor, _key(form)] = self._convert(tensor, self._beside(source, form))
        return self._converted[tensor, _key(form)]

    def give_out(self, name: str, through: Form) -> None:
        """Convert an output that was computed in another form. `through` is a grid to round it to on the way."""
        if self.computed(name) != name:
            source = self.converted(self.computed(name), through) if through else self.computed(name)
            self._convert(source, self._under_its_name(self._editor.tensors[name], self._outputs[name]))

    def _convert(self, source: str, result: Tensor) -> str:
        return self._editor.compute("DEQUANTIZE" if result.type == FLOAT else "QUANTIZE", [source], result)

    def _under_its_name(self, original: Tensor, form: Form) -> Tensor:
        if form is None:
            return original
        return replace(original, type=form.scheme.dtype, quantization=Quantization.of(form))

    def _beside(self, original: Tensor, form: Form) -> Tensor:
        dtype = form.scheme.dtype if form else FLOAT
        stem = original.name.removesuffix(f"_{original.type}")
        return original.like(self._editor.fresh(f"{stem}_{dtype}"), dtype, Quantization.of(form) if form else None)


def _key(form: Form) -> object:
    return form and (form.scheme.dtype, Quantization.of(form).key)
