"""Measurements that do not rely on Calibrant's own."""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

THREADS = int(os.environ.get("CALIBRANT_BENCHMARK_THREADS", 2))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def program_cost(*command, printed=os.devnull, timeout=None, statuses=(0,)):
    """The cost of a whole process, whose output goes to the file `printed`. It raises on another exit status."""
    # A child starts with its parent's peak, so a small process stands between.
    wrapper = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        f"code = subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], 'w'), timeout={timeout}).returncode;"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9);"
        "sys.exit(code)"
    )
    arguments = [sys.executable, "-c", wrapper, printed, *map(str, command)]
    run = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if run.returncode not in statuses or not run.stdout:
        raise RuntimeError(f"{' '.join(arguments[4:])} failed: {run.stderr[-1500:]}")
    return Cost(*map(float, run.stdout.split()))


def process_cost(*command, printed=os.devnull, timeout=900):
    """The cost of a whole Python process, or None if it fails or takes over `timeout` seconds."""
    try:
        return program_cost(sys.executable, *command, printed=printed, timeout=timeout)
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return None


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])


def outputs(model, batches):
    """Each output, for all the batches."""
    return [np.concatenate(parts) for parts in zip(*(model.run(None, batch) for batch in batches), strict=True)]


def sqnr(reference, actual):
    signal, noise = (np.sum(np.square(values), dtype=np.float64) for values in (reference, reference - actual))
    return 10 * np.log10(signal / max(noise, 1e-300))


def perplexity(model, batches):
    losses = []
    for batch in batches:
        logits, following = model.run(None, batch)[0][0, :-1], batch["input_ids"][0, 1:]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following])
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def median_seconds(runs, turns=40, repeats=3):
    """Taken in turns, so that a noisy moment hits all alike. Only each turn's last run counts, when caches are warm."""
    times = [[] for _ in runs]
    for _ in range(turns):
        for run, taken in zip(runs, times, strict=True):
            for _ in range(repeats):
                start = time.perf_counter()
                run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def print_table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def shown(value, digits=1):
    return "" if value is None else f"{value:.{digits}f}"
