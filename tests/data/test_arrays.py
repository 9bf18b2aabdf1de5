import json
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file

from calibrant import CalibrantError
from calibrant.data import numpy_files
from tests.data.reading import ROWS, floats, read, values
from tests.support import normal


def test_every_format_gives_the_same_rows(tmp_path):
    records = [{"x": row} for row in ROWS.tolist()]
    np.save(tmp_path / "a.npy", ROWS.astype(">f8"))
    np.save(tmp_path / "fortran.npy", np.asfortranarray(ROWS))
    np.savez_compressed(tmp_path / "b.NPZ.npz", x=ROWS, y=np.arange(6))
    np.savez(tmp_path / "fortran.npz", np.asfortranarray(ROWS))
    save_file({"x": ROWS}, tmp_path / "c.safetensors")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["x"] = ROWS
    (tmp_path / "e.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "f.json").write_text(json.dumps(records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "g.parquet")
    for file in tmp_path.iterdir():
        assert values(file, batch_size=4) == [ROWS[:4].tolist(), ROWS[4:].tolist()], file


def test_files_named_after_the_inputs_are_read_together(write):
    write("set/x.npy", ROWS)
    write("set/mask.npy", ROWS + 1)
    (batch,) = read("set", [floats("x", "N", 4), floats("mask", "N", 4)])
    assert batch.feed["mask"].tolist() == (batch.feed["x"] + 1).tolist()


def test_a_pickled_npy_is_refused(write):
    with pytest.raises(CalibrantError, match=r"a\.npy.*objects"):
        read(write("a.npy", np.array([[{}] * 4])))


def test_a_fortran_npy_is_not_reread_for_every_batch(write, monkeypatch):
    array = normal(100, 3, 4)
    write("a.npy", np.asfortranarray(array))
    mapped = []
    open_memmap = np.lib.format.open_memmap
    monkeypatch.setattr(np.lib.format, "open_memmap", lambda *a, **k: mapped.append(1) or open_memmap(*a, **k))
    monkeypatch.setattr(numpy_files, "_GATHERED_BYTES", array.nbytes // 2 + 48)
    found = read("a.npy", [floats("x", "N", 3, 4)], batch_size=2)
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in found]), array)
    assert len(mapped) <= 5  # the header, and two passes of two stretches


@pytest.mark.parametrize("array", [normal(200, 4), np.asfortranarray(normal(200, 4)), normal(2, 100, 4)])
def test_an_npz_member_is_read_once(tmp_path, monkeypatch, array):
    np.savez_compressed(tmp_path / "a.npz", x=array)
    sizes = []
    original = zipfile.ZipExtFile.read
    monkeypatch.setattr(zipfile.ZipExtFile, "read", lambda self, size: sizes.append(size) or original(self, size))
    assert len(read(tmp_path / "a.npz", batch_size=2)) == 100
    assert sum(sizes) < 1.1 * array.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_rows_already_read_do_not_stay_in_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f", (4096, 16384))  # 256 MiB, sparse on disk
    script = """
import re, sys, numpy as np
from calibrant.data import Data, InputSpec, batches
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
count = sum(batch.record.samples for batch in batches(Data(sys.argv[1]), [InputSpec("x", np.dtype("f"), ("N", 16384))]))
print(count, (peak() - before) // 1024)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.npy"])
    count, growth_in_mib = map(int, output.split())
    assert count == 4096
    assert growth_in_mib < 64


def test_hdf5_links_to_other_files_are_not_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = ROWS
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "x")
    with pytest.raises(CalibrantError, match="lacks the model's input 'x'"):
        read(tmp_path / "a.h5")


def test_an_hdf5_dataset_whose_bytes_are_in_another_file_is_refused(tmp_path):
    ROWS.tofile(tmp_path / "other.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", ROWS.shape, ROWS.dtype, external=[(str(tmp_path / "other.bin"), 0, ROWS.nbytes)])
    with pytest.raises(CalibrantError, match="stored in another file"):
        read(tmp_path / "a.h5")
