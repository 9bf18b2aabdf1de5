"""Hugging Face checkpoints to ONNX, with transformers' exporter and the names that optimum gives inputs and outputs.

`loading` reads the model, `samples` makes up inputs for it, `graphs` says what each graph computes, `export` traces
and checks them, and `merging` joins a decoder's two graphs. No data is needed, so every job exports the same model.
"""
