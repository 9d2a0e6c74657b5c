"""Several processes on one run, and several runs at once."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, Shell
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icd_hier.app.study import Study
from icd_hier.runs.execution import Sampling

# An update of 5 notes does not divide by 2, and the epoch's last leaves one process with nothing.
EXACT = ["dropout=0", "precision=fp32", "batch_size=5", "learning_rate=0.002", "term_notes=0.05"]


def trained(folder, monkeypatch, *overrides):
    monkeypatch.setenv("ICD_HIER_RUNS", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as on a machine with no GPU
    study = Study.open("", "synthetic", "test", [*EXACT, *overrides], out=folder / "out")
    arms = [study.arm("t5-hi"), study.arm("frequency")]
    study.train(*arms)
    study.train(arms[0], sampling=Sampling(2, 5))
    return arms[0].runs[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        return trained(tmp_path_factory.mktemp("alone"), patch)


@pytest.mark.parametrize("scheduler", ["none", "local"])
def test_two_processes_give_the_weights_and_scores_of_one(alone, scheduler, tmp_path, monkeypatch):
    shared = trained(tmp_path, monkeypatch, "processes=2", f"scheduler={scheduler}")
    for file in ["backbone/model.safetensors", "code_rows.safetensors"]:
        ours, expected = (load_file(run.folder / "coder" / file) for run in (shared, alone))
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    assert shared.history["losses"] == [pytest.approx(parts, abs=1e-4) for parts in alone.history["losses"]]
    assert "2 process(es)" in (shared.folder / "log.txt").read_text()
    drawn = EventAccumulator(str(shared.folder / "curves")).Reload().Scalars("train/loss")
    assert [event.value for event in drawn] == pytest.approx([parts["loss"] for parts in shared.history["losses"]])
    for name in ["val", "test", "dropout-2-5"]:
        ours, expected = (run.scores(name) for run in (shared, alone))
        np.testing.assert_allclose(ours.dense(expected.codes), expected.dense(expected.codes), atol=1e-4)


LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
LAUNCHER += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

COUNT_THREADS = """
import atexit, os, pathlib

def count():
    threads = sum("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
    os.write(1, b"some " if threads else b"none ")

atexit.register(count)  # the first to be registered runs last
from icd_hier.cli.main import main
from icd_hier.training.process_group import process_group
process_group.join()
count()
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_process_group_ends_its_threads_before_python_shuts_down(tmp_path):
    """One that is left aborts its process now and then, after all the work is done."""
    arguments = ["train", "t5", "--corpus=synthetic", "--profile=test", "--out=model"]
    command = [*LAUNCHER, sys.executable, "-c", COUNT_THREADS, *arguments]
    environment = Shell(tmp_path).environment | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    assert (output.count("some"), output.count("none")) == (2, 2) and (tmp_path / "model").is_dir()


def test_coding_under_a_launcher_prints_each_note_once(icd_hier):
    command = ["code", ROOT / "examples/notes.csv", ROOT / "examples/note.txt", "--format", "jsonl"]
    shared = Shell(icd_hier.folder, LAUNCHER)(*command, CUDA_VISIBLE_DEVICES="").stdout
    assert len(shared.splitlines()) == 17 and shared == icd_hier(*command).stdout


def test_bench_gives_rows_whose_outputs_agree(icd_hier):
    rows = json.loads(icd_hier("bench", "metrics", "reading", "--toy", "--json").stdout)
    assert [(row["name"], row["agrees"], row["ratio"] > 0) for row in rows] == [
        ("metrics", True, True),
        ("reading", True, True),
    ]
