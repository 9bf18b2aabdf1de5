"""What each of a checkpoint's tensors is to the model that loads it."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import nn

from calibrant.backends.torch.layers import is_transposed_linear
from calibrant.llm.checkpoint.files import CheckpointFiles
from calibrant.llm.checkpoint.stacks import LoadingRules, skeleton
from calibrant.llm.container import MatrixRole
from calibrant.llm.tensors import are_tied


class TensorUse(NamedTuple):
    role: MatrixRole | None  # None unless it is a matrix
    is_loaded: bool  # by the language model, unlike a vision encoder or a head for drafting tokens
    is_transposed: bool = False  # it is stored as (inputs, outputs)


def uses_of(files: CheckpointFiles) -> dict[str, TensorUse]:
    """For each tensor that has values, but for a head that only repeats the embedding."""
    model = skeleton(files.config, files.auto_class)
    rules = LoadingRules(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    head = model.get_output_embeddings()
    language_model = {*model.get_decoder().modules(), head}
    uses = {}
    stored_as = {}
    for name, shape in files.shapes.items():
        if not math.prod(shape):
            continue
        parameter, _ = rules.destination(name)
        module = modules.get(parameter.rpartition(".")[0]) if rules.has(parameter) else None
        stored_as[module] = name
        role = None
        if len(shape) == 2:
            role = MatrixRole.HEAD if module is head else MatrixRole.LINEAR
            if isinstance(module, nn.Embedding):
                role = MatrixRole.EMBEDDING
            elif rules.is_stack(parameter) and name.endswith(".weight"):
                role = MatrixRole.EXPERT
        is_transposed = role is not None and module is not None and is_transposed_linear(module)
        uses[name] = TensorUse(role, module in language_model, is_transposed)
    embedding, stored_head = stored_as.get(model.get_input_embeddings()), stored_as.get(head)
    if stored_head and are_tied(files, embedding or "", stored_head):
        if embedding:
            del uses[stored_head]
        else:
            uses[stored_head] = TensorUse(MatrixRole.EMBEDDING, is_loaded=True)
    return uses
