"""For each kind of operator, how a gradient passes from its outputs to its inputs."""

from calibrant.graph.gradients.rules import elementwise, moving, products, reducing
from calibrant.graph.gradients.rules.step import Rule

RULES: dict[str, Rule] = elementwise.RULES | moving.RULES | products.RULES | reducing.RULES
