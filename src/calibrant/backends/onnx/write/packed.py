"""Writes ONNX Runtime's kernel for quantized weights, MatMulNBits, where the runtime cannot make it itself.

It does so from a DequantizeLinear and a MatMul only if the codes lie in the same graph, and otherwise fails to load the
model. The branches of a merged decoder read theirs from the outer graph, so that they are stored once.
"""

import numpy as np
import onnx_ir as ir
import xxhash

from calibrant.backends.onnx.edit import RUNTIME_DOMAIN, Editor
from calibrant.core.numerics import Grid

_BLOCK_SIZES = (16, 32, 64, 128, 256)
# Where a whole row has one scale, each block repeats it. Larger ones store fewer, and round the input more coarsely.
_BLOCK_OF_A_ROW = 64
_INPUT_AS_INT8 = 4  # the accuracy level that the runtime gives the kernels it makes itself


class Packer:
    """Layers with equal codes share their constants."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._constants: dict[tuple[object, ...], ir.Value] = {}

    def pack(self, product: ir.Node, name: str, codes: np.ndarray, grid: Grid) -> None:
        """Turn a MatMul into the kernel, if there is one for this grid. The codes are (outputs, inputs)."""
        scheme = grid.scheme
        bits = scheme.format.bits
        block_size = scheme.block_size if scheme.granularity == "block" else _BLOCK_OF_A_ROW
        if bits not in (4, 8) or block_size not in _BLOCK_SIZES:
            return
        outputs, inputs = codes.shape
        blocks = -(-inputs // block_size)
        offset = 1 << (bits - 1) if scheme.dtype.startswith("int") else 0  # the kernel's codes have no sign

        def for_each_block(values: np.ndarray) -> np.ndarray:
            by_row = values.reshape(outputs if values.ndim else 1, -1)
            return np.broadcast_to(by_row, (outputs, blocks))

        whole_blocks = np.pad(codes.astype(np.int16) + offset, [(0, 0), (0, blocks * block_size - inputs)])
        operands = {
            "packed": _packed(whole_blocks, bits).reshape(outputs, blocks, -1),
            "scales": for_each_block(grid.scale).astype(np.float32),
            "zero_points": _packed(for_each_block(grid.zero_point) + offset, bits),
        }
        product.domain = RUNTIME_DOMAIN
        product.op_type = "MatMulNBits"
        product.resize_inputs(1 + len(operands))
        for index, (role, values) in enumerate(operands.items(), start=1):
            product.replace_input_with(index, self._constant(f"{name}_{role}", values))
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block_size, "accuracy_level": _INPUT_AS_INT8}
        for attribute, value in sizes.items():
            product.attributes[attribute] = ir.AttrInt64(attribute, value)
        self._editor.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)

    def _constant(self, name: str, values: np.ndarray) -> ir.Value:
        values = np.ascontiguousarray(values)
        content = values.dtype, values.shape, xxhash.xxh3_128_digest(values.data)
        if content not in self._constants:
            self._constants[content] = self._editor.constant(name, values)
        return self._constants[content]


def _packed(rows: np.ndarray, bits: int) -> np.ndarray:
    """As bytes. Of two 4-bit codes, the first is the lower half."""
    rows = rows.astype(np.uint8)
    if bits == 8:
        return rows
    rows = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)])
    return rows[:, 0::2] | rows[:, 1::2] << 4
