"""The files that language models are served from: GGUF and compressed-tensors, behind the protocol `Container`."""

from calibrant.backends.containers.opening import open_container
from calibrant.backends.containers.parts import Parts
from calibrant.backends.containers.protocol import Container, Option, Role, Slot, Source, Written

__all__ = ["Container", "Option", "Parts", "Role", "Slot", "Source", "Written", "open_container"]
