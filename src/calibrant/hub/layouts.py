"""Recognises the layout of a folder, and finds its graphs or its weights."""

from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError, some_names
from calibrant.hub.folder import GraphRole, read_config, read_modules
from calibrant.support.files import existing_file

GENAI_CONFIG = "genai_config.json"
SHARD_INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
MANIFEST = "calibrant.json"  # in an output folder; it lists what was written
GRAPH_FOLDERS = ("", "onnx/")

_MODULE_FILES = ("config.json", SINGLE_SHARD)

# Graphs of transformers.js's multimodal models, without which the decoder beside them cannot run.
OTHER_PARTS = ("embed_tokens.onnx", "vision_encoder.onnx", "audio_encoder.onnx")


def module_files(folder: Path) -> list[str]:
    """The files that the steps after a sentence-transformers model may have, such as "1_Pooling/config.json"."""
    return [f"{path}/{name}" for path in _module_types(folder) for name in _MODULE_FILES]


def check_modules(folder: Path) -> None:
    """Refuse a sentence-transformers model whose quantized folder would lack a layer."""
    for path, kind in _module_types(folder).items():
        if kind.endswith(".Dense") and not (folder / path / SINGLE_SHARD).is_file():
            raise CalibrantError(
                f"{folder / path} holds no {SINGLE_SHARD}, and pickled weights are not passed on. "
                "Load the model with sentence-transformers, and save it again."
            )


def _module_types(folder: Path) -> dict[str, str]:
    """The class of each step that has a folder of its own, by that folder."""
    steps = [step for step in read_modules(folder) if step.get("path")]
    return {_inner_path(step["path"], folder / "modules.json"): str(step.get("type")) for step in steps}


def genai_graph(folder: Path) -> str | None:
    """The name of the graph that genai_config.json gives; None if the folder has another layout."""
    file = folder / GENAI_CONFIG
    if not file.exists():
        return None
    model = read_config(file).get("model")
    if not isinstance(model, dict) or not isinstance(model.get("decoder"), dict):
        raise CalibrantError(f"{file} describes no decoder. Build the model again.")
    others = [
        name for name, part in model.items() if name != "decoder" and isinstance(part, dict) and "filename" in part
    ]
    if others or model["decoder"].get("pipeline"):
        raise CalibrantError(
            f"{file} describes a model of several graphs, and only a decoder alone is read in this layout. "
            "Give each .onnx file by itself."
        )
    return _inner_path(model["decoder"].get("filename"), file)


def graphs_in(folder: Path) -> dict[GraphRole, Path]:
    """The graphs that have optimum's names, beside the configs or in onnx/; empty if there is none."""
    for place in GRAPH_FOLDERS:
        graphs = {role: file for role in GraphRole if (file := folder / place / f"{role}.onnx").is_file()}
        is_an_output = place and (folder / place / MANIFEST).exists() and not (folder / MANIFEST).exists()
        if graphs and not is_an_output:
            return _whole_model(graphs, folder / place)
    return {}


def _whole_model(graphs: dict[GraphRole, Path], place: Path) -> dict[GraphRole, Path]:
    """The graphs that make up one model."""
    if GraphRole.MODEL in graphs and GraphRole.ENCODER not in graphs:
        return {GraphRole.MODEL: graphs[GraphRole.MODEL]}
    if others := [name for name in OTHER_PARTS if (place / name).exists()]:
        raise CalibrantError(
            f"{place} holds a multimodal model, with {some_names(others)}, which is not read as a whole. "
            "Give each .onnx file by itself."
        )
    decoders = [role for role in (GraphRole.DECODER_MERGED, GraphRole.DECODER) if role in graphs]
    if GraphRole.ENCODER in graphs and decoders:
        return {role: file for role, file in graphs.items() if role is not GraphRole.MODEL}
    if decoders:  # optimum once gave these names to language models that have no encoder
        return {GraphRole.MODEL: graphs[decoders[0]]}
    raise CalibrantError(
        f"{place} holds {some_names([file.name for file in graphs.values()])} but no {GraphRole.DECODER_MERGED}.onnx "
        f"or {GraphRole.DECODER}.onnx. Export the whole model again, or give the .onnx file itself."
    )


def would_be_read(path: Path, folder: Path) -> bool:
    """Whether an output at this path would be taken for the float model of `folder`."""
    places = [(folder / place).resolve() for place in GRAPH_FOLDERS]
    return path.resolve() in [*places, *(place / f"{role}.onnx" for place in places for role in GraphRole)]


def lone_graph(folder: Path) -> Path | None:
    """The folder's one ONNX file, whatever it is called; None if it has none."""
    files = sorted(file for place in GRAPH_FOLDERS for file in folder.glob(f"{place}*.onnx"))
    if len(files) > 1:
        names = some_names([file.relative_to(folder).as_posix() for file in files])
        raise CalibrantError(f"{folder} holds {names}, but no model.onnx. Give the path of the one that you mean.")
    return files[0] if files else None


def shard_names(folder: Path) -> list[str]:
    """The safetensors files that a checkpoint in this folder would have."""
    index = folder / SHARD_INDEX
    if (folder / SINGLE_SHARD).exists() or not index.exists():
        return [SINGLE_SHARD]
    shards = read_config(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CalibrantError(f"{index} lists no weights. Download or save the model again.")
    names = sorted({_inner_path(name, index) for name in shards.values()})
    if others := [name for name in names if not name.endswith(".safetensors")]:
        raise CalibrantError(
            f"{index} lists {some_names(others)}, and only safetensors are read. Save the model again."
        )
    return names


def weights_in(folder: Path) -> tuple[Path, ...]:
    """A checkpoint's safetensors files; empty if the folder is no checkpoint."""
    if not (folder / SINGLE_SHARD).exists() and not (folder / SHARD_INDEX).exists():
        return ()
    # transformers would follow either of these to other weights, which may be pickled.
    named = read_config(folder / "config.json").get("transformers_weights")
    if (folder / ADAPTER_CONFIG).exists():
        raise adapter_refusal(str(folder))
    if named not in (None, SINGLE_SHARD, SHARD_INDEX):
        raise CalibrantError(
            f"The config in {folder} names other weights than {SINGLE_SHARD}. "
            "Merge them into one model, and write that with save_pretrained."
        )
    return tuple(existing_file(folder / name) for name in shard_names(folder))


def adapter_refusal(name: str) -> CalibrantError:
    return CalibrantError(
        f"{name} holds an adapter, such as a LoRA. First merge it into its base model, with the peft package: "
        f'AutoPeftModelForCausalLM.from_pretrained({name!r}).merge_and_unload().save_pretrained("merged"). Save the '
        "tokenizer there too, and quantize that folder."
    )


def _inner_path(name: object, origin: Path) -> str:
    """A path from a config, if it stays within the model's folder."""
    if isinstance(name, str) and name.isprintable() and not set(name) & set("\\:"):
        path = PurePosixPath(name)
        if path.parts and not path.is_absolute() and ".." not in path.parts:
            return str(path)
    raise CalibrantError(f"{origin} names {name!r}, which is no path within its folder. Correct it.")
