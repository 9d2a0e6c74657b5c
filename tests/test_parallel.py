"""The parallel map, wherever a user may call it from."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count

import psutil
import pytest
from conftest import ROOT

from icd_hier import UserError, load_coder, load_corpus
from icd_hier.core import parallel
from icd_hier.core.parallel import parallel_map, usable_cores

UNGUARDED = """
import itertools, os, sys, threading, time
from icd_hier.core.parallel import parallel_map

threading.Thread(target=time.sleep, args=[60], daemon=True).start()
print("started", flush=True)

def work(n):
    time.sleep(0.01)
    return os.getpid()

results = parallel_map(work, itertools.count(), processes=2)
try:
    print(next(pid for pid in results if pid != os.getpid()), flush=True)
    for _ in results:
        pass
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture
def impatient(monkeypatch):
    """Workers start at once, and the test may leave none behind."""
    monkeypatch.setattr(parallel, "_PATIENCE", 1e-9)
    yield
    assert not [child for child in psutil.Process().children() if "serve()" in " ".join(child.cmdline())]


def in_a_worker(work):
    """`work`, but the caller idles through its own share and gives None."""
    caller = os.getpid()
    return lambda item: time.sleep(0.005) if os.getpid() == caller else work(item)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_script_with_no_guard_runs_once_and_its_workers_end_with_it(tmp_path, sent, status):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=ROOT, process_group=0, **pipes) as process:
        started, worker = process.stdout.readline(), int(process.stdout.readline())
        os.killpg(process.pid, getattr(signal, sent))  # as a terminal sends Ctrl-C
        rest = process.communicate(timeout=60)  # the worker holds standard error open while it lives
    assert (started, rest, process.returncode) == ("started\n", ("", ""), status)
    assert any(has_ended(worker) or time.sleep(0.1) for _ in range(100))


def test_a_few_items_start_no_process(monkeypatch):
    monkeypatch.setattr(parallel, "_launched", None)
    assert list(parallel_map(abs, range(-3, 0), processes=8)) == [3, 2, 1]
    assert list(parallel_map(abs, [])) == []


def test_results_keep_their_order_and_input_is_read_only_a_little_ahead(impatient):
    caller, read, by_workers = os.getpid(), count(), 0

    def work(n):
        print("What a worker prints must not reach its pipe.", flush=True)
        time.sleep(0.001 if n % 7 else 0.004)
        return n, os.getpid()

    for expected, (n, pid) in enumerate(parallel_map(work, read, processes=3)):
        assert n == expected
        if (by_workers := by_workers + (pid != caller)) == 600:
            break
    assert next(read) - n <= (3 * parallel._AHEAD + 2) * parallel._LARGEST_BATCH


def test_a_fault_in_a_worker_comes_after_every_earlier_result(impatient):
    def refuse(n):
        raise UserError(f"{n}")

    results = []
    with pytest.raises(UserError) as fault:
        for result in parallel_map(in_a_worker(refuse), count(), processes=2):
            results.append(result)
    assert len(results) == int(str(fault.value)) > 0


def test_a_fault_in_the_input_comes_after_every_earlier_result(impatient):
    results = parallel_map(abs, (1 // (100 - n) for n in count()), processes=2)
    assert len([next(results) for _ in range(100)]) == 100
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_worker_that_dies_is_reported(impatient):
    with pytest.raises(UserError, match="PYTHON_CPU_COUNT"):
        list(parallel_map(in_a_worker(os._exit), count(), processes=2))


def test_a_process_that_is_one_of_several_keeps_to_one_core(impatient, monkeypatch):
    assert next(filter(None, parallel_map(in_a_worker(lambda _: usable_cores()), count(), processes=2))) == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert usable_cores() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux has it")
def test_it_keeps_to_the_cores_that_it_was_given():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_worker_codes_as_the_caller_does(impatient, capfd):
    texts = list(load_corpus(ROOT / "examples/notes.csv").notes["text"])
    code = partial(load_coder().code, texts, top=10, date="2021-03-01", terms={"heartburn": "never"})
    expected = code()
    found = next(filter(None, parallel_map(in_a_worker(lambda _: code()), count(), processes=2)))
    assert found == expected and all(note.release.startswith("FY2021") for note in found)
    assert "leaked" not in capfd.readouterr().err
