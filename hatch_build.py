"""Makes Calibrant depend on the build of ONNX Runtime that is installed already, and otherwise on the CPU's.

The builds are separate distributions that write the same folder, and a requirement cannot say "any one of them". So a
fixed dependency on `onnxruntime` would make pip overwrite a user's `onnxruntime-gpu`.
"""

import os
import site
import sys
from importlib.metadata import distributions

from hatchling.metadata.plugin.interface import MetadataHookInterface

CPU_BUILD = "onnxruntime"


def installed_build(folders: list[str]) -> str:
    """The distribution that provides `import onnxruntime`. Plug-ins and extensions have similar names, and do not."""
    for distribution in distributions(path=folders):
        name = distribution.metadata.get("Name", "")
        if name.startswith(CPU_BUILD) and name != CPU_BUILD:
            files = {file.as_posix() for file in distribution.files or ()}
            if "onnxruntime/__init__.py" in files:
                return name
    return CPU_BUILD


def site_folders() -> list[str]:
    """pip hides these from `sys.path` while it builds, but runs the build with the environment's own interpreter."""
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:  # outside a virtual environment
        folders.append(site.getusersitepackages())
    return folders


class RuntimeHook(MetadataHookInterface):
    def update(self, metadata: dict) -> None:
        build = os.environ.get("CALIBRANT_ONNXRUNTIME") or installed_build(site_folders())
        metadata["dependencies"] = [*self.config["dependencies"], build + self.config["onnxruntime"]]
