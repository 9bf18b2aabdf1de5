"""Gives a target its container, whose libraries are imported only then."""

from calibrant.backends.containers.protocol import Container, Source
from calibrant.errors import CalibrantError, choose, import_extra
from calibrant.planning.settings import AUTO, NONE
from calibrant.planning.target import Target
from calibrant.targets.compressed_tensors import COMPRESSED_TENSORS
from calibrant.targets.gguf import GGUF

_TARGETS = {target.name: target for target in (GGUF, COMPRESSED_TENSORS)}


def open_container(
    target: Target | str, source: Source, activations: str = NONE, block_size: int | None = None
) -> Container:
    """Lay a checkpoint out in a target's format, or refuse it. Nothing is written.

    Args:
        target: "gguf" or "compressed-tensors".
        source: The float checkpoint.
        activations: "none", or for compressed-tensors "int8" or "dynamic", which both mean int8 with a scale for each
            token. "auto" means "none".
        block_size: How many weights share a scale in compressed-tensors. None chooses one that divides every layer.
    """
    name = target if isinstance(target, str) else target.name
    chosen = _TARGETS[choose("target for a checkpoint", name, _TARGETS)]
    if activations != AUTO and activations not in chosen.activations:
        raise CalibrantError(f"{chosen.name} takes the activations {', '.join(chosen.activations)}, not {activations}.")
    if block_size is not None and block_size not in chosen.block_sizes:
        sizes = ", ".join(map(str, chosen.block_sizes)) or "none, since each type has its own"
        raise CalibrantError(f"{chosen.name} cannot take the block size {block_size}. It takes: {sizes}.")
    if getattr(source.config, "quantization_config", None):
        raise CalibrantError(f"{source.folder.name} is quantized already. Give the float checkpoint.")

    import_extra("transformers", "llm")
    if chosen is GGUF:
        import_extra("gguf", "llm")
        from calibrant.backends.containers.gguf.container import GgufContainer

        return GgufContainer(source)

    from calibrant.backends.containers.compressed.container import CompressedContainer

    return CompressedContainer(source, rounds_inputs=activations not in (AUTO, NONE), group_size=block_size)
