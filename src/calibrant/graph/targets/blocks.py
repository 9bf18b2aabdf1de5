"""For runtimes that refuse or misread a last block that is shorter than the others."""

from collections.abc import Iterator, Sequence

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer
from calibrant.core.network.qdq import QdqTensor
from calibrant.graph.planning.target import Breach


def whole_block_size(layer: Layer, wanted: int, allowed: Sequence[int]) -> int | None:
    """The largest block, up to the wanted size, that the layer's rows divide into. None if there is none."""
    return max((size for size in allowed if size <= wanted and layer.columns % size == 0), default=None)


def check_whole_blocks(network: Network, tensors: Sequence[QdqTensor]) -> Iterator[Breach]:
    for found in tensors:
        block_size = found.op.attributes.get("block_size")
        if block_size and found.is_constant:
            width = network.constants[found.tensor].shape[found.op.attributes.get("axis", 1)]
            if width % block_size:
                yield Breach("whole blocks", found.tensor)
