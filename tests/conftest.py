import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["CALIBRANT_CACHE"] = "off"  # tests leave nothing in the home folder
sys.modules["openvino_telemetry"] = None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data and checks that lies beside the repository."""
    folder = Path(os.environ.get("CALIBRANT_SHARED", Path(__file__).resolve().parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(f"needs the outside data in {folder}")
    return folder


@pytest.fixture(scope="session")
def download():
    """Fetches files of a Hugging Face model, and gives their folder."""
    from huggingface_hub import hf_hub_download

    def fetch(repository, *files):
        try:
            paths = [hf_hub_download(repository, file) for file in files]
        except Exception as error:
            pytest.skip(f"needs {repository} from Hugging Face ({type(error).__name__})")
        return Path(paths[0].removesuffix(files[0]))

    return fetch


@pytest.fixture
def cli(capsys):
    from calibrant.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def case(tmp_path):
    """A small model and its data, as files."""
    from tests.support import feeds, mlp, write_case

    return write_case(tmp_path, mlp(), feeds(16, 32))
