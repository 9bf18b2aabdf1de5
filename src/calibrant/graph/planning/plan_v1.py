"""Reads plans of format version 1. The keys below are those in users' files, and must never change.

Version 1 has no codes for biases and other constants. `planning.encoding` adds them when such a plan is replayed.
"""

from typing import Any

import numpy as np

from calibrant.core.numerics import Grid, Scheme
from calibrant.core.numerics.transforms import ChannelTransform
from calibrant.graph.planning.entries import ActivationPlan, ConstantPlan, LayerPlan, Mode, Rescaling, TablePlan
from calibrant.support.archive import Arrays

Record = dict[str, Any]


def read_fields(content: Record, arrays: Arrays) -> Record:
    """The fields of a `Plan`, from a file's content and arrays."""

    def array(record: Record | None) -> Any:
        if record is None:
            return None
        return arrays[record["key"]].view(np.dtype(record["dtype"]))

    def grid(record: Record | None) -> Grid | None:
        if record is None:
            return None
        return Grid(_scheme(record["scheme"]), array(record["scale"]), array(record["zero_point"]))

    def transform(record: Record) -> ChannelTransform:
        return ChannelTransform(array(record["gain"]), array(record["shift"]))

    def layer(record: Record) -> LayerPlan:
        return LayerPlan(
            name=record["name"],
            kind=record["kind"],
            mode=Mode(record["mode"]),
            reason=record["reason"],
            grid=grid(record["grid"]),
            codes=array(record["codes"]),
            bias=array(record["bias"]),
        )

    def activation(record: Record) -> ActivationPlan:
        return ActivationPlan(
            tensor=record["tensor"],
            grid=grid(record["grid"]),
            consumers=record["readers"],
            reason=record["reason"],
            transform=transform(record) if record["gain"] else None,
            row_floor=record["row_floor"],
            row_magnitudes=record["row_magnitudes"],
            restored=record.get("restored", False),  # the earliest files lack it
        )

    def constant(record: Record) -> ConstantPlan:
        return ConstantPlan(record["op"], record["index"], array(record["values"]), grid(record["grid"]))

    def table(record: Record) -> TablePlan:
        return TablePlan(
            name=record["name"],
            grid=grid(record["grid"]),
            codes=array(record["codes"]),
            layer=record["layer"],
            gain=array(record["gain"]),
        )

    def rescaling(record: Record) -> Rescaling:
        return Rescaling(record["tensors"], record["axis"], transform(record))

    return {
        "fingerprint": content["fingerprint"],
        "target": content["target"],
        "recipe": content["recipe"],
        "layers": [layer(record) for record in content["layers"]],
        "activations": [activation(record) for record in content["activations"]],
        "constants": [constant(record) for record in content["constants"]],
        "tables": [table(record) for record in content["tables"]],
        "rescalings": [rescaling(record) for record in content["rescalings"]],
    }


def _scheme(record: Record) -> Scheme:
    return Scheme(
        record["dtype"],
        symmetric=record["symmetric"],
        granularity=record["granularity"],
        axis=record["axis"],
        block_size=record["block_size"],
        narrow=record["narrow"],
        reduce_range=record["reduce_range"],
    )
