import os
import threading

import numpy  # noqa: F401  (loads BLAS)
import pytest
import threadpoolctl

from calibrant.support import parallel
from calibrant.support.progress import listening


def test_items_run_at_once_and_come_back_in_order(monkeypatch):
    monkeypatch.setattr(parallel, "default_threads", lambda: 2)
    second_is_done = threading.Event()

    def work(item):
        if item == "first":
            assert second_is_done.wait(60)
        second_is_done.set()
        return item.upper()

    reports = []
    with listening(lambda *report: reports.append(report)):
        assert parallel.parallel_map(work, ["first", "second"], "Working") == ["FIRST", "SECOND"]
    assert reports[-1] == ("Working", 2, 2)


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel.parallel_map(lambda item: 1 / item, [1, 0, 2])


def test_blas_uses_one_thread_meanwhile():
    def fewest_blas_threads(_):
        return min(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")

    if not threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        pytest.skip("this BLAS cannot be limited")
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert parallel.parallel_map(fewest_blas_threads, [0]) == [1]


@pytest.mark.parametrize(("cores", "threads"), [(3, 3), (96, 8)])
def test_threads_follow_the_cores_that_the_process_may_use(cores, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores), raising=False)
    assert parallel.default_threads() == threads


def test_a_pool_has_as_many_threads_as_asked_for_and_its_tasks_start_no_more():
    everyone = threading.Barrier(12, timeout=60)

    def work(_):
        everyone.wait()
        return set(parallel.parallel_map(lambda _: threading.get_ident(), [0, 1, 2])) == {threading.get_ident()}

    with parallel.thread_pool(12):
        assert all(parallel.parallel_map(work, range(12)))
