"""An encoder with its decoder: opening their folder for a job, and saving the result as a folder again."""

from __future__ import annotations

from dataclasses import replace

from calibrant.backends.onnx.seq2seq.stored import Seq2Seq, load_seq2seq
from calibrant.data.tokenizer import Tokenizer
from calibrant.errors import CalibrantError
from calibrant.evaluate.budget import Budget
from calibrant.flow.result import Result
from calibrant.graph.jobs.folders import OpenedFolder, as_folder
from calibrant.graph.planning.target import Target


def open_seq2seq(opened: OpenedFolder) -> Seq2Seq:
    """A tokenizer that the data names takes the place of the folder's."""
    data = opened.data or opened.evaluation
    return load_seq2seq(opened.folder, data.tokenizer if data else None)


def check_seq2seq_job(seq2seq: Seq2Seq, target: Target, budget: Budget, is_measured: bool) -> None:
    """Refuse before the work what such a model cannot do."""
    if not target.runs_on_onnxruntime:
        raise CalibrantError(
            f"{seq2seq.name} is an encoder with its decoder, whose folder is for ONNX Runtime. Leave out the target, "
            f"or quantize each of its files alone for {target.name}."
        )
    if budget.metric is not None:
        raise CalibrantError(
            f"A metric scores one session, and {seq2seq.name} has several. Give max_drop alone, which then bounds the "
            "word error rate or chrF."
        )
    if is_measured:
        Tokenizer(seq2seq.tokenizer)


def as_seq2seq_folder(result: Result, quantized: Seq2Seq) -> Result:
    """The same result, which then saves as a folder."""
    source = quantized.folder
    if unused := [file.name for role, file in source.graphs.items() if role not in quantized.graphs]:
        note = f"The merged decoder does the work of {' and '.join(unused)}, so only it was quantized and is saved."
        result = replace(result, comparison=result.comparison.with_fact("files", note))
    return as_folder(result, source, quantized, quantized.graphs)
