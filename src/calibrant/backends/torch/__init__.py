"""PyTorch modules as a backend. `model` holds the interface that the pipeline uses.

- Calling a module as its owner does: `binding`, `probing`, `calling`, `evaluation`.
- Observing it: `observe`, `counting`.
- The blocks of the walk: `tape`, `schedule`, `replay`, `blocks`.
- Quantized copies: `copying`, `int8_linear`, `product`, `storage`.
- To ONNX: `export`, `export_check`.
"""
