"""What retrains a run, and how a worker's failure reaches whoever asked for it."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import ROOT

from icd_hier import load_corpus
from icd_hier.core.settings import Profile
from icd_hier.models import registry
from icd_hier.models.baselines.frequency import FrequencyCoder
from icd_hier.runs import placement, source
from icd_hier.runs.listing import list_runs
from icd_hier.runs.run import Run

PROFILE = Profile.load("test")


@pytest.fixture(scope="module")
def corpus():
    return load_corpus("synthetic", profile=PROFILE)


def test_changing_a_metric_or_a_plot_retrains_nothing(tmp_path, monkeypatch):
    modules, locate = [model.module for model in registry._ours().values()], source.module_file

    def hash_after_editing(is_edited):
        def module_file(module):
            if not is_edited(module):
                return locate(module)
            (copy := tmp_path / "edited.py").write_text(locate(module).read_text() + "\nEDITED = True\n")
            return copy

        monkeypatch.setattr(source, "module_file", module_file)
        return source.code_hash.__wrapped__(*modules, "icd_hier.runs.execution")

    # Training itself uses these: to choose an epoch, a threshold or a term to learn.
    in_training = {f"icd_hier.evaluation.{name}" for name in ["matrices", "validation", "decisions"]}
    reported = tuple(f"icd_hier.{folder}." for folder in ["evaluation", "reporting", "experiments", "app"])
    unedited = hash_after_editing(lambda module: False)
    assert hash_after_editing(lambda module: module.startswith(reported) and module not in in_training) == unedited
    assert hash_after_editing(lambda module: module == "icd_hier.evaluation.validation") != unedited


@pytest.mark.parametrize(
    ("fault", "message", "state"),
    [("bug", "Mine failed with ZeroDivisionError. See .*log.txt", "failed"), ("kill", "status -9", "interrupted")],
)
def test_a_worker_that_fails_says_how(fault, message, state, corpus, tmp_path, monkeypatch, request):
    class Failing(FrequencyCoder):
        @classmethod
        def fit(cls, task, settings):
            print('["A line that looks like a result", ""]', flush=True)
            return os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else 1 / 0

    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path))
    request.addfinalizer(registry._registered.cache_clear)
    with pytest.raises(RuntimeError, match=message):
        placement.finish([("Mine", Run.plan(Failing, corpus, PROFILE), corpus)], PROFILE.read(placement.Placement))
    assert [run["state"] for run in list_runs()] == [state]


HASH = """
from icd_hier.runs.definitions import class_hash
STOP = {"no", "not", "denies", "without", "never"}
BayesCoder.skips = lambda self, word: word in STOP or word in {"a", "an", "the", "of", "and"}
print(class_hash(BayesCoder))
"""


def test_a_class_has_the_same_hash_in_every_process():
    command = [sys.executable, "-c", (ROOT / "examples/my_model.py").read_text() + HASH]
    assert len({subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


def test_the_default_coder_does_not_wait_for_pydantic():
    """In Python. On the command line, typer imports it to read the options."""
    probe = "import sys, icd_hier; print(len(icd_hier.load_coder().code('Asthma.')), 'pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "1 False\n"
