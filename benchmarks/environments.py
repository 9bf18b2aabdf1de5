"""Virtual environments for the peers that cannot be installed beside Calibrant."""

import subprocess
import sys

from benchmarks.models import CACHE


def python_with(name, *requirements):
    """The Python of an environment that has these packages and PyTorch. It is made on first use."""
    folder = CACHE / "environments" / name
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", *requirements], check=True)
        (folder / "installed").touch()
    return python
