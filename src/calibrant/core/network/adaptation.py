"""`Adaptation`: how a model is changed for its target, apart from being quantized."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Adaptation:
    """A plan stores it, so that the plan is replayed on the very graph that it was made for.

    Attributes:
        rewrites: The names of the backend's rewrites to apply. Each leaves the model's result as it is.
        input_shapes: The sizes that inputs are fixed to, by name.
    """

    rewrites: tuple[str, ...] = ()
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.rewrites or self.input_shapes)
