"""The same batches give the same model, however they are spread and whatever dies on the way."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
from PIL import Image

import calibrant
from calibrant import CalibrantError, CalibrantWarning
from calibrant.backends.onnx import save
from calibrant.graph.jobs import workers
from tests.support import cnn, feeds, mlp, sqnr, write_case

DATA = feeds(8, 3, 12, 12, count=20)


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path, cnn(), DATA)


@pytest.fixture(scope="module")
def expected():
    return calibrant.quantize(cnn(), DATA, verify=False, workers=1).model


def model_from(stats):
    return calibrant.quantize(cnn(), stats=stats, verify=False).model


def test_threads(case, expected):
    assert calibrant.quantize(case.model, case.data, verify=False, workers=5).model == expected


def test_shards_merge_in_any_order(cli, case, expected):
    files = [case.folder / f"{index}.calib" for index in (3, 1, 2)]
    for file in files:
        assert cli("calibrate", case.model, "--data", case.data, "--shard", f"{file.stem}/3", "-o", file).status == 0
    cli("merge", *files, "-o", case.folder / "merged.calib")
    cli("calibrate", case.model, "--data", case.data, "-o", case.folder / "whole.calib")
    assert (case.folder / "merged.calib").read_bytes() == (case.folder / "whole.calib").read_bytes()
    assert model_from(case.folder / "merged.calib") == expected
    overlapping = cli("merge", files[0], case.folder / "whole.calib", "-o", case.out)
    assert (overlapping.status, "overlap" in overlapping.err, case.out.exists()) == (2, True, False)
    assert cli("calibrate", case.model, "--data", case.data, "--shard", "0/3", "-o", case.out).status == 2


def test_statistics_of_another_model_do_not_merge():
    with pytest.raises(CalibrantError, match="another model"):
        calibrant.calibrate(cnn(), DATA).merge(calibrant.calibrate(mlp(), feeds(4, 32)))


class Recording(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(1)
        self.sent = []

    def submit(self, function, task):
        self.sent.append(task)
        return super().submit(function, task)


def test_workers_read_their_own_shards_and_get_the_model_once(case, expected):
    with Recording() as pool:
        assert model_from(calibrant.calibrate(case.model, case.data, executor=pool)) == expected
    assert {type(task.batches) for task in pool.sent} == {workers.Shard}
    assert sum(task.pickled_observer is not None for task in pool.sent) == 1


def test_workers_in_another_folder_find_relative_paths(tmp_path, monkeypatch):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, *arguments):
            monkeypatch.chdir(tmp_path / "photos")
            return super().submit(*arguments)

    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Image.new("RGB", (12, 12), "white").save("photos/a.png")
    Path("settings.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    with Elsewhere(1) as pool:
        stats = calibrant.calibrate(
            cnn(), calibrant.Data("photos", preprocessor="settings.json"), executor=pool, rows=0
        )
    assert stats["x"].max_val == 2


def test_holding_out_does_not_depend_on_the_executor(case):
    with ThreadPoolExecutor(2) as pool:
        spread = calibrant.quantize(case.model, case.data, executor=pool)
    assert (spread.model, spread.comparison.data) == (calibrant.quantize(case.model, case.data).model, "held-out")


def killing(pids):
    for index, feed in enumerate(DATA):
        if index == 17:
            os.kill(pids()[0], signal.SIGKILL)
        yield feed


def test_a_process_pool_even_if_a_worker_is_killed(case, expected):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert model_from(calibrant.calibrate(case.model, case.data, executor=pool)) == expected
        with pytest.warns(CalibrantWarning, match="worker died"):
            assert (
                model_from(calibrant.calibrate(case.model, killing(lambda: list(pool._processes)), executor=pool))
                == expected
            )


def test_a_dask_cluster_even_if_a_worker_is_killed(cli, case, expected):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        run = cli(
            "calibrate", case.model, "--data", case.data, "--scheduler", cluster.scheduler_address, "-o", case.out
        )
        assert (run.status, model_from(case.out)) == (0, expected)
        pids = list(client.run(os.getpid).values())
        assert model_from(calibrant.calibrate(case.model, killing(lambda: pids), executor=client)) == expected
        (case.data / "batch_3.npz").write_bytes(
            (case.data / "batch_3.npz").read_bytes().replace(DATA[3]["x"].tobytes()[:4], b"\xff" * 4)
        )
        with pytest.raises(CalibrantError, match="batch_3"):
            calibrant.calibrate(case.model, case.data, executor=client)


INTERRUPTED = """
import os, signal, sys
from calibrant.cli import main
from calibrant.graph.jobs import checkpoint
from calibrant.backends.onnx.observe import OnnxObserver

checkpoint._SHORTEST_INTERVAL, checkpoint._WORK_PER_SAVE = {interval}, 0
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
observe = OnnxObserver.observe
def interrupted(self, batch, stats):
    if batch.record.position == 9:
        os.kill(os.getpid(), {signal})
    observe(self, batch, stats)
OnnxObserver.observe = interrupted
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("sent", "interval", "status"), [(signal.SIGINT, 1000, 130), (signal.SIGTERM, 1000, 143), (signal.SIGKILL, 0, -9)]
)
def test_resuming_gives_the_uninterrupted_result(cli, case, sent, interval, status):
    command = ["calibrate", case.model, "--data", case.data, "-o", case.out]
    script = INTERRUPTED.format(signal=int(sent), interval=interval)
    run = subprocess.run([sys.executable, "-c", script, *command], env=os.environ | {"TMPDIR": str(case.folder)})
    if sent != signal.SIGKILL:
        assert not list(case.folder.glob("calibrant-*"))
    checkpoint = case.folder / "out.onnx.checkpoint"
    assert (run.returncode, case.out.exists()) == (status, False)
    assert 5 < len(calibrant.Statistics.load(checkpoint).batches) < 20
    assert "other data" in cli(*command, "--resume", "--batch-size", 3).err
    assert (cli(*command, "--resume").status, checkpoint.exists()) == (0, False)
    cli(*command[:-1], case.folder / "whole.calib")
    assert case.out.read_bytes() == (case.folder / "whole.calib").read_bytes()


def test_an_interrupt_saves_what_an_executors_workers_have_returned(tmp_path):
    def interrupted():
        yield from DATA
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        calibrant.calibrate(cnn(), interrupted(), executor=pool, checkpoint=tmp_path / "saved")
    assert len(calibrant.Statistics.load(tmp_path / "saved").batches) == 8


def test_a_worker_that_lacks_the_model_gets_it(case, expected):
    class Forgetful(Recording):
        def submit(self, function, task):
            def without_memory(task):
                workers._observers.clear()
                return function(task)

            return super().submit(without_memory, task)

    with Forgetful() as pool:
        assert model_from(calibrant.calibrate(case.model, case.data, executor=pool)) == expected
    assert [task.pickled_observer is None for task in pool.sent].count(True) == 2


def test_a_model_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "LARGEST_SINGLE_FILE", 1000)
    for method in ("minmax", "auto"):
        calibrant.quantize(mlp(), feeds(16, 32), method=method).save(tmp_path / "q.onnx")
    onnx.checker.check_model(tmp_path / "q.onnx")
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
    assert sqnr(mlp(), tmp_path / "q.onnx", feeds(16, 32, seed=1)) > 28
