"""Records a loaded decoder layer as tapes, which the walk's sections then run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from calibrant.backends.torch.sections import TapeSection, cut_into_sections
from calibrant.backends.torch.tape import Tape, record
from calibrant.flow.walk import Stream
from calibrant.llm.checkpoint.anatomy import Anatomy
from calibrant.llm.checkpoint.model import BatchContext, DecoderLayer


def sections_of(
    decoder_layer: DecoderLayer,
    weights: Collection[str],
    streams: Sequence[Stream],
    contexts: Mapping[int, BatchContext],
    to_the_end: bool,
) -> Iterator[TapeSection]:
    """The sections up to those of `weights` that it holds. With `to_the_end`, one more gives the next state.

    Recording costs a run of the decoder layer, so batches share a tape wherever it holds for them.
    """
    model = decoder_layer.model
    anatomy = decoder_layer.anatomy
    linear = [name for group in anatomy.groups for name in group if model.weight_name(name) in weights]
    experts = {
        name: model.experts[name]
        for name in anatomy.experts
        if any(each in weights for each in model.experts[name].names)
    }
    modules = {name: model.module.get_submodule(name) for name in (*linear, *experts)}

    tapes: dict[int, Tape] = {}
    general: list[Tape] = []
    with model.multiplying([Anatomy([linear], experts=list(experts))], model.product), torch.no_grad():
        for stream in streams:
            position = stream.batch.record.position
            context = contexts[position]
            fitting = (each for each in general if contexts[each.position].has_same_call(context, decoder_layer.index))
            tape = next(fitting, None)
            if tape is None:
                state = {name: model.device.copy(array) for name, array in stream.exact.items()}
                tape = record(partial(decoder_layer.forward, state, context), modules, position, state)
                general += [tape] if tape.is_general else []
            tapes[position] = tape
    layers = [model.layer_of[model.weight_name(name) or ""] for name in linear]
    runners = {name: each.run_with for name, each in experts.items()}
    return cut_into_sections(tapes, modules, layers, runners, decoder_layer.handed_on if to_the_end else ())
