"""A model that is a folder or a name on the Hub: opening it for a job, and saving the result as a folder again."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibrant.backends.model import Stored
from calibrant.backends.onnx.load import LoadedModel, load
from calibrant.backends.onnx.save import save
from calibrant.data import Data, complete_data
from calibrant.errors import CalibrantError, some_names, warn
from calibrant.evaluate.publishing import public_figures
from calibrant.evaluate.tasks import pooling
from calibrant.flow.result import Result
from calibrant.graph.jobs.backend import OneFile
from calibrant.graph.jobs.exports import exported_graphs
from calibrant.graph.jobs.stale_exports import is_stale
from calibrant.hub import GraphRole, Layout, ModelFolder, check_output_folder, find_folder, model_card, write_folder
from calibrant.hub.companions import copy_companions
from calibrant.hub.heads import task_of
from calibrant.hub.javascript import WEIGHTS_SUFFIX
from calibrant.hub.layouts import SHARD_INDEX, SINGLE_SHARD
from calibrant.hub.writing import check_not_read_back
from calibrant.support.files import PathLike, check_outputs


@dataclass(frozen=True, eq=False)
class OpenedFolder:
    """A folder's model, ready for a job.

    Attributes:
        folder: Its graphs and configs. A checkpoint has been exported, and its files last as long as this record.
        graph: The model, if it is one graph; None if it has several parts.
        data: The data, completed with the model's tokenizer or processor.
        evaluation: Likewise, the data to verify on.
        task: The task that the config implies; None to recognise it from the outputs.
    """

    folder: ModelFolder
    graph: LoadedModel | None
    data: Data | None
    evaluation: Data | None
    task: str | None


def open_folder(
    model: PathLike | ModelFolder, data: Data | None = None, evaluation: Data | None = None
) -> OpenedFolder:
    """Find the model, export it if it is a checkpoint, and complete the data from it."""
    found = _without_stale_graphs(find_folder(model))
    data = data and complete_data(data, found.path)
    evaluation = evaluation and complete_data(evaluation, found.path)
    folder = _exported(found) if found.layout is Layout.CHECKPOINT else found
    if GraphRole.MODEL not in folder.graphs:
        return OpenedFolder(folder, None, data, evaluation, None)
    graph = _load_graph(folder)
    return OpenedFolder(folder, graph, data, evaluation, task_of(folder, _logits(graph), _is_pairs(data or evaluation)))


def _without_stale_graphs(folder: ModelFolder) -> ModelFolder:
    """Training goes on in a folder, and leaves an earlier export behind. From the Hub only one form is fetched."""
    has_checkpoint = any((folder.path / name).is_file() for name in (SINGLE_SHARD, SHARD_INDEX))
    if folder.layout is not Layout.ONNX or folder.hub_name or not has_checkpoint:
        return folder
    try:
        checkpoint = find_folder(folder.path, checkpoint=True)
    except CalibrantError:
        return folder  # it is not whole, so the graphs are all there is
    graphs = list(folder.graphs.values())
    if not is_stale(graphs, checkpoint.weights):
        return folder
    warn(
        f"{some_names([str(graph) for graph in graphs])} was not exported from the safetensors that {folder.name} now "
        "holds, so those are exported anew. To quantize that graph instead, give its own path."
    )
    return replace(checkpoint, name=folder.name)


def _exported(checkpoint: ModelFolder) -> ModelFolder:
    """The model in optimum's layout, in a temporary folder that is deleted with the record."""
    temporary = Path(tempfile.mkdtemp(prefix="calibrant-"))
    try:
        path = temporary / checkpoint.path.resolve().name
        companions = copy_companions(checkpoint, path)
        graphs = exported_graphs(checkpoint, path)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    folder = replace(
        checkpoint,
        path=path,
        origin=checkpoint.path,
        layout=Layout.ONNX,
        graphs=graphs,
        weights=(),
        companions=companions,
    )
    weakref.finalize(folder, shutil.rmtree, temporary, ignore_errors=True)
    return folder


def _load_graph(folder: ModelFolder) -> LoadedModel:
    graph = load(folder.graphs[GraphRole.MODEL], folder.name)
    # Labels may name their classes, and a graph in onnx/ has no config beside it.
    if class_names := folder.config.get("id2label"):
        graph.model.metadata_props.setdefault("id2label", json.dumps(class_names, ensure_ascii=False))
    if pooling_config := folder.pooling:
        graph.model.metadata_props[pooling.METADATA_KEY] = pooling.Pooling.of(pooling_config).as_metadata()
    return graph


def _logits(graph: LoadedModel) -> list[int | None] | None:
    for output in graph.model.graph.outputs:
        if output.name == "logits":
            return [size if isinstance(size, int) else None for size in output.shape or ()]
    return None


def _is_pairs(data: Data | None) -> bool:
    return data is not None and "," in (data.text_column or "")


@dataclass(frozen=True, eq=False)
class FolderOutput:
    """The `JobOutput` of a folder's model: its quantized graphs, with its configs and a model card.

    Attributes:
        folder: The float model. None of its graphs or weights is copied.
        stored: The quantized model.
        graphs: What takes the place of each graph. Those of other roles are left out.
        evidence: The figures for the card.
    """

    folder: ModelFolder
    stored: Stored
    graphs: Mapping[GraphRole, LoadedModel]
    evidence: str

    def in_memory(self) -> Any:
        return self._only_graph().in_memory()

    def save(self, path: PathLike) -> None:
        """Write the folder, or the graph alone if `path` ends in .onnx."""
        if _is_graph_file(path):
            check_not_read_back(Path(path), self.folder)
            self._only_graph().save(path)
            return
        with write_folder(path, self.folder, model_card(self.folder, self.evidence)) as staged:
            for role, graph in self.graphs.items():
                save(graph.model, staged / self.folder.place(role), WEIGHTS_SUFFIX)

    def _only_graph(self) -> OneFile:
        if len(self.graphs) > 1:
            raise _several_graphs(self.folder)
        return OneFile(next(iter(self.graphs.values())))


def as_folder(result: Result, folder: ModelFolder, stored: Stored, graphs: Mapping[GraphRole, Any]) -> Result:
    """The same result, which saves these graphs in a folder like the float model's, and never replaces its files."""
    output = FolderOutput(folder, stored, graphs, public_figures(result.comparison))
    return replace(result, output=output, inputs=[*result.inputs, *folder.files], folder=folder)


def check_folder_output(path: PathLike, folder: ModelFolder) -> None:
    """Raise before the work what `FolderOutput.save` would raise after it. `folder` may still be a checkpoint."""
    if not _is_graph_file(path):
        check_output_folder(path, folder)
    elif folder.is_seq2seq:
        raise _several_graphs(folder)
    else:
        check_outputs([path], folder.files)
        check_not_read_back(Path(path), folder)


def _is_graph_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".onnx" and not Path(path).is_dir()


def _several_graphs(folder: ModelFolder) -> CalibrantError:
    return CalibrantError(f"{folder.name} is a model of several graphs, which no one file holds. Save it as a folder.")
