import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from calibrant import CalibrantError
from calibrant.support.archive import archive_kind, archive_version, read_archive, write_archive

CONTENT = {"name": "量", "numbers": [1, 2.5, None]}
ARRAYS = {"matrix": np.arange(6, dtype="f").reshape(2, 3).T, "scalar": np.array(7), "empty": np.empty((0, 2), "u1")}


@pytest.fixture
def path(tmp_path):
    write_archive(tmp_path / "file", "plan", 2, CONTENT, ARRAYS)
    return tmp_path / "file"


def read(path, kind="plan", newest=3):
    with read_archive(path, kind, newest) as parts:
        return parts


def test_it_reads_back_and_is_plain_safetensors(path):
    np.testing.assert_equal(read(path), (CONTENT, ARRAYS))
    np.testing.assert_equal(safetensors.numpy.load_file(path), ARRAYS)
    assert (archive_kind(path), archive_version(path)) == ("plan", 2)


def test_it_has_the_permissions_of_any_new_file(path):
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_another_kind_or_a_newer_version_is_named(path):
    with pytest.raises(CalibrantError, match="It is a plan file"):
        read(path, kind="statistics")
    with pytest.raises(CalibrantError, match="Upgrade"):
        read(path, newest=1)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: content[:-1], id="truncated"),
        pytest.param(lambda content: content[:-1] + b"\1", id="an array"),
        pytest.param(lambda content: content.replace(b"2.5", b"3.5"), id="the content"),
        pytest.param(lambda content: content.replace(b"[3,2]", b"[2,3]"), id="a shape"),
        pytest.param(lambda content: b"\xff" * 8 + content[8:], id="the header's size"),
    ],
)
def test_damage_is_noticed(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CalibrantError, match="damaged or truncated"):
        read(path)


def test_a_full_disk_leaves_the_earlier_file_whole(path):
    pytest.importorskip("resource")
    program = """
import resource, sys, numpy
from calibrant import CalibrantError
from calibrant.support.archive import write_archive
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    write_archive(sys.argv[1], "plan", 2, {}, {"large": numpy.zeros(5000)})
except CalibrantError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"Cannot write {path}")
    assert "Free some space" in done.stdout
    assert list(path.parent.iterdir()) == [path]
    np.testing.assert_equal(read(path), (CONTENT, ARRAYS))
