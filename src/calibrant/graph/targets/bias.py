"""The bias of runtimes whose kernels add it to a 32-bit accumulator."""

import numpy as np

from calibrant.core.network.graph import Network
from calibrant.core.network.layers import Layer, joins_bias
from calibrant.core.numerics import Scheme

# Half of an int32's range, which leaves the other half to the products.
LARGEST_INT32_BIAS = 2.0**30


def int32_where_joined(network: Network, layer: Layer, weights: Scheme) -> type[np.integer] | None:
    """A bias that is added after the kernel stays float."""
    return np.int32 if joins_bias(network, layer) else None
