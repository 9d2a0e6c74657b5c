"""Kills, a full disk, damaged checkpoints and rival processes lose nothing that was finished."""

import json
import random
import time
from contextlib import suppress

import psutil
import pytest
from conftest import ROOT, Shell, write_table

TRAIN = ["train", "t5-hi", "--corpus", ROOT / "examples/notes.csv", "--profile", "test"]
TRAIN += ["--set", "epochs=60", "--set", "patience=60", "--set", "checkpoint_seconds=0"]


def kill(process):
    """As a power cut would: all its processes at once, with no chance to tidy up."""
    parent = psutil.Process(process.pid)
    parent.suspend()  # so that it starts no other meanwhile
    for member in [*parent.children(recursive=True), parent]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def kill_at_random(shell, command, times, once_it_says, within):
    rng = random.Random(0)
    for _ in range(times):
        with shell.start(*command) as process:
            assert any(once_it_says in line for line in process.stderr)
            time.sleep(rng.uniform(0, within))
            assert process.poll() is None
            kill(process)


def model_files(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("unbroken"))
    shell(*TRAIN, "--out", "model")
    return model_files(shell.folder / "model")


def test_training_survives_kills_a_cut_checkpoint_and_a_full_disk(icd_hier, unbroken):
    command = [*TRAIN, "--out", "model"]
    kill_at_random(icd_hier, command, 3, "epoch", within=0.1)
    checkpoint = max(icd_hier.folder.glob("runs/*/*/checkpoint*"), key=lambda path: path.name)
    before = checkpoint.read_bytes()
    # No file may pass 50 kB, so each write fails part of the way through.
    full = Shell(icd_hier.folder, ["bash", "-c", 'ulimit -f 50; exec "$@"', "--"])(*command, status=2).stderr
    assert "resuming" in full and "is full" in full and "Traceback" not in full
    assert checkpoint.read_bytes() == before
    checkpoint.write_bytes(before[: len(before) // 2])
    assert "is damaged" in icd_hier(*command).stderr
    assert model_files(icd_hier.folder / "model") == unbroken


def test_two_processes_on_one_run_train_it_once(icd_hier, unbroken):
    processes = [icd_hier.start(*TRAIN, "--out", name) for name in "ab"]
    logs = [process.communicate()[1] for process in processes]
    assert sum(log.count("epoch 1 of") for log in logs) == 1
    assert [model_files(icd_hier.folder / name) for name in "ab"] == [unbroken] * 2


def test_a_killed_audit_asks_nothing_twice(icd_hier, llm):
    write_table(icd_hier.folder / "ward.csv", [{"text": f"Note number{i}", "codes": "I10"} for i in range(400)])
    command = ["audit", "ward.csv", "--endpoint", llm.url, "--format", "jsonl", "--out"]
    llm.answer = lambda document: (time.sleep(0.05), llm.first_words(document))[1]
    store = icd_hier.folder / "killed/verdicts.jsonl"
    for _ in range(2):
        kill_at_random(icd_hier, [*command, "killed"], 5, "ward:", within=0.4)
    llm.answer = llm.first_words
    resumed = icd_hier(*command, "killed").stdout
    keys = [json.loads(line)["note"] for line in store.read_text().splitlines() if line.endswith("]}")]
    # Only a request that was under way at a kill is sent again.
    assert len(keys) == len(set(keys)) == 400 and len(llm.asked) <= 400 + 10 * 4
    assert resumed == icd_hier(*command, "unbroken").stdout


def test_a_killed_reproduction_ends_with_the_same_exhibits(icd_hier):
    command = ["reproduce", "--profile", "test", "--only", "data", "--only", "distance_loss"]
    command += ["--set", "sweep.epochs=3", "--set", "checkpoint_seconds=0", "--out"]
    kill_at_random(icd_hier, [*command, "killed"], 2, "Study 1", within=2.5)
    kill_at_random(icd_hier, [*command, "killed"], 1, "epoch 1", within=0.2)
    icd_hier(*command, "killed")
    icd_hier(*command, "unbroken")  # from the same runs: that a resumed run is exact is tested above
    killed, unbroken = (
        {f.name: f.is_file() and f.read_bytes() for f in (icd_hier.folder / name).iterdir()}
        for name in ["killed", "unbroken"]
    )
    assert killed == unbroken and "thesis_figure_7.png" in killed


def test_a_failing_study_names_its_cell_and_leaves_no_exhibit(icd_hier):
    (icd_hier.folder / "sitecustomize.py").write_text(
        "import sys\nif 'ipykernel_launcher' in sys.orig_argv:\n    import seaborn\n    del seaborn.boxplot\n"
    )
    command = ["reproduce", "--profile", "test", "--only", "data", "--out", "out"]
    message = icd_hier(*command, status=1, PYTHONPATH=str(icd_hier.folder)).stderr
    assert "10_data.ipynb failed in cell [" in message and not list(icd_hier.folder.glob("out/thesis_*"))
    assert "Not run, or not finished: 10_data" in (icd_hier.folder / "out/index.html").read_text()
