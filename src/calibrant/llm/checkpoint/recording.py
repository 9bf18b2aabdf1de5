"""Records a loaded decoder layer as tapes, which the walk's sections then run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from calibrant.backends.torch.sections import HIDDEN, cut_into_sections
from calibrant.backends.torch.tape import Tape, record
from calibrant.core.network.layers import Layer
from calibrant.flow.walk import Section, Stream
from calibrant.llm.checkpoint.model import BatchContext, DecoderLayer


def sections_of(
    decoder_layer: DecoderLayer,
    layers: Mapping[str, Layer],
    streams: Sequence[Stream],
    contexts: Mapping[int, BatchContext],
    to_the_end: bool,
) -> Iterator[Section]:
    """The sections up to those of `layers` that it holds. With `to_the_end`, one more gives its output.

    Recording costs a run of the decoder layer, so batches share a tape wherever it holds for them.
    """
    held = [layers[name] for group in decoder_layer.anatomy.groups for name in group if name in layers]
    modules = {layer.name: decoder_layer.module.get_submodule(layer.name) for layer in held}
    tapes: dict[int, Tape] = {}
    general: list[Tape] = []
    for stream in streams:
        position = stream.batch.record.position
        context = contexts[position]
        tape = next((each for each in general if contexts[each.position].has_same_calls(context)), None)
        if tape is None:
            hidden = torch.tensor(stream.exact[HIDDEN])
            with torch.no_grad():
                tape = record(partial(decoder_layer.forward, hidden, context), modules, position, {HIDDEN: hidden})
            general += [tape] if tape.is_general else []
        tapes[position] = tape
    return cut_into_sections(tapes, modules, held, to_the_end)
