"""For each kind of operator, how a gradient passes from its outputs to its inputs."""

from calibrant.sensitivity.rules import elementwise, moving, products, reducing
from calibrant.sensitivity.rules.step import Rule

RULES: dict[str, Rule] = elementwise.RULES | moving.RULES | products.RULES | reducing.RULES
