"""GGUF files, as llama.cpp and Ollama load them.

- The file: `header`, `container` to write it and `reading` to read it back, all by a `layout`. `opening` chooses one.
- The `builtin` layout: `families`, `hyperparameters`, and `vocabulary` with `splitting`. `checking` compares keys.
- That of a `template`: `matching` finds its matrices, `origin` accounts for the rest, and `converter` makes one.
- The runtime: `llama_cpp` runs its programs, and `kernels` imitates their rounding.
"""
