"""PyTorch modules as a backend. `model` holds the interface that the jobs use.

- Calling a module as its owner does: `binding`, `probing`, `calling`, `evaluation`.
- Observing it: `observe`, `counting`.
- The sections of the walk: `tape`, `schedule`, `replay`, `sections`.
- Quantized copies: `copying`, `int8_linear`, `product`, `storage`.
- To ONNX: `export`, `export_check`.
"""
