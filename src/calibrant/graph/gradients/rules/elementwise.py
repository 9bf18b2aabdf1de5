"""Gradients of the operators that work on each element by itself."""

from collections.abc import Callable

import numpy as np

from calibrant.graph.gradients.rules.step import BackwardStep, Rule, summed_to

Slope = Callable[[BackwardStep, np.ndarray, np.ndarray], np.ndarray | float]  # of the output y, at the input x

_GELU_AS_SIGMOID = 1.702  # x * sigmoid(1.702 x) is within 0.03 of GELU


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _swish_slope(x: np.ndarray) -> np.ndarray:
    gate = _sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _gelu_slope(step: BackwardStep, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    biased = x + step.input(1) if step.has_input(1) else x
    return _swish_slope(_GELU_AS_SIGMOID * biased)


_SLOPES: dict[str, Slope] = {
    "Abs": lambda step, x, y: np.sign(x),
    "Clip": lambda step, x, y: x == y,
    "Cos": lambda step, x, y: -np.sin(x),
    "Elu": lambda step, x, y: np.where(x > 0, 1, y + step.attribute("alpha", 1.0)),
    "Erf": lambda step, x, y: 1.1284 * np.exp(-x * x),
    "Exp": lambda step, x, y: y,
    "Gelu": _gelu_slope,
    "HardSigmoid": lambda step, x, y: ((y > 0) & (y < 1)) * np.float32(step.attribute("alpha", 0.2)),
    "HardSwish": lambda step, x, y: np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0),
    "LeakyRelu": lambda step, x, y: np.where(x > 0, np.float32(1), np.float32(step.attribute("alpha", 0.01))),
    "Log": lambda step, x, y: 1 / x,
    "Mish": lambda step, x, y: _swish_slope(x),
    "Neg": lambda step, x, y: -1.0,
    "PRelu": lambda step, x, y: np.where(x > 0, 1, step.input(1)),
    "Reciprocal": lambda step, x, y: -y * y,
    "Relu": lambda step, x, y: x > 0,
    "Sigmoid": lambda step, x, y: y * (1 - y),
    "Sin": lambda step, x, y: np.cos(x),
    "Softplus": lambda step, x, y: _sigmoid(x),
    "Softsign": lambda step, x, y: (1 - np.abs(y)) ** 2,
    "Sqrt": lambda step, x, y: 0.5 / y,
    "Tanh": lambda step, x, y: 1 - y * y,
    "com.microsoft.BiasGelu": _gelu_slope,
    "com.microsoft.FastGelu": _gelu_slope,
    "com.microsoft.Gelu": _gelu_slope,
    "com.microsoft.QuickGelu": lambda step, x, y: _swish_slope(step.attribute("alpha", _GELU_AS_SIGMOID) * x),
}


def _by_slope(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    return step.gradient * _SLOPES[step.op.kind](step, step.input(0), step.output)


def _unchanged(step: BackwardStep, index: int) -> np.ndarray | None:
    """Rounding that the model does already is taken to let small errors through."""
    return step.gradient if index == 0 else None


def _add(step: BackwardStep, index: int) -> np.ndarray:
    return summed_to(step.input(index).shape, step.gradient)


def _subtract(step: BackwardStep, index: int) -> np.ndarray:
    return _add(step, index) if index == 0 else -_add(step, index)


def _multiply(step: BackwardStep, index: int) -> np.ndarray:
    return summed_to(step.input(index).shape, step.gradient * step.input(1 - index))


def _divide(step: BackwardStep, index: int) -> np.ndarray:
    gradient = step.gradient / step.input(1)
    if index == 1:
        gradient = -gradient * step.output
    return summed_to(step.input(index).shape, gradient)


def _power(step: BackwardStep, index: int) -> np.ndarray | None:
    if index != 0:
        return None
    base = step.input(0)
    exponent = step.input(1).astype(np.float32)
    slope = np.divide(exponent * step.output, base, out=np.zeros(step.output.shape, np.float32), where=base != 0)
    return summed_to(base.shape, step.gradient * slope)


def _squared_difference(step: BackwardStep, index: int) -> np.ndarray:
    return summed_to(step.input(index).shape, 2 * step.gradient * (step.input(index) - step.input(1 - index)))


def _select_extreme(step: BackwardStep, index: int) -> np.ndarray:
    values = step.input(index)
    return summed_to(values.shape, step.gradient * (values == step.output))


def _where(step: BackwardStep, index: int) -> np.ndarray | None:
    if index == 0:
        return None
    is_taken = step.input(0) if index == 1 else ~step.input(0)
    return summed_to(step.input(index).shape, step.gradient * is_taken)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SLOPES, _by_slope),
    **dict.fromkeys(("Cast", "CastLike", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear"), _unchanged),
    "Add": _add,
    "Sum": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _divide,
    "Pow": _power,
    "Max": _select_extreme,
    "Min": _select_extreme,
    "Where": _where,
    "litert.SQUARED_DIFFERENCE": _squared_difference,
}
