"""Holds a quantized model against a target's table and its own checks, which needs no package of that runtime."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from calibrant.core.network.graph import Network
from calibrant.core.network.qdq import QdqTensor, find_qdq_tensors
from calibrant.core.numerics import FORMATS
from calibrant.core.recipes.settings import DYNAMIC
from calibrant.errors import some_names
from calibrant.graph.planning.target import Breach, Target


def broken_rules(network: Network, target: Target) -> list[str]:
    """One message for each rule that the model breaks."""
    tensors = find_qdq_tensors(network)
    breaches = list(_against_table(network, tensors, target))
    for check in target.checks:
        breaches += check(network, tensors)
    return messages_for(breaches, target)


def messages_for(breaches: Iterable[Breach], target: Target) -> list[str]:
    """One for each rule."""
    names_by_rule = defaultdict(list)
    for rule, name in breaches:
        names_by_rule[rule].append(name)
    return [f"{target.name} needs {rule}, unlike {some_names(names, 3)}." for rule, names in names_by_rule.items()]


def _against_table(network: Network, tensors: Sequence[QdqTensor], target: Target) -> Iterator[Breach]:
    for found in tensors:
        rules = _constant_rules(found, target) if found.is_constant else _activation_rules(network, found, target)
        for rule in rules:
            yield Breach(rule, found.tensor)
        if not (found.scale > 0).all():
            yield Breach("positive scales", found.tensor)
        if target.symmetric_only and found.zero_point.any():
            yield Breach("zero points of 0", found.tensor)
    if DYNAMIC not in target.activations:
        for op in network.ops:
            if op.kind == "DynamicQuantizeLinear":
                yield Breach("static Q/DQ", op.name)


def _constant_rules(found: QdqTensor, target: Target) -> Iterator[str]:
    """The rules that a stored tensor breaks. Besides a weight, it may be an operand or a bias."""
    allowed = {*target.weights, *target.activations}
    if target.largest_bias_code:
        allowed.add("int32")
    if found.dtype not in allowed:
        yield f"{' or '.join(target.weights)} weights"
    block_size = found.op.attributes.get("block_size")
    if block_size and block_size not in target.block_sizes:
        yield f"blocks of {' or '.join(map(str, sorted(target.block_sizes)))}"


def _activation_rules(network: Network, found: QdqTensor, target: Target) -> Iterator[str]:
    """The rules that a quantized activation breaks."""
    formats = [name for name in target.activations if name in FORMATS]
    if found.dtype not in (*formats, *target.converted_activations):
        yield f"{' or '.join(formats)} activations"
    if found.scale.size > 1:
        yield "one scale for each activation"
        return
    producer = network.producer.get(found.tensor)
    if producer is not None:
        fixed = target.fixed_grids.get((producer.kind, found.dtype))
        if fixed and fixed != (found.scale.item(), found.zero_point.item()):
            yield f"its fixed grid after {producer.kind}"
