"""`check_coder` passes our models and catches broken ones, and a model from outside works from end to end."""

import json
import pickle
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass, replace
from importlib import invalidate_caches
from uuid import uuid4

import joblib
import numpy as np
import pytest
import torch
from conftest import ROOT

from icd_hier import Scores, UserError, check_coder, load_coder, load_corpus, train_coder
from icd_hier.core.scores import Span
from icd_hier.core.settings import Profile, own_settings, settings_file
from icd_hier.data.labels import LabelSettings
from icd_hier.evaluation.decisions import DecisionSettings
from icd_hier.models import registry
from icd_hier.models.baselines.frequency import FrequencyCoder
from icd_hier.runs.listing import list_runs
from icd_hier.runs.placement import Placement
from icd_hier.runs.run import Run
from icd_hier.training.loop import LoopSettings


@pytest.mark.parametrize("model", list(settings_file()["models"]))
def test_each_of_our_models_passes_check_coder(model):
    assert len(check_coder(model, ["max_steps=1", "batch_size=4", "term_notes=0", "trees=2", "fit_notes=8"])) == 9


def changing(change):
    """A coder whose scores are those of the baseline, after `change(scores, texts)`."""
    return {"predict": lambda self, texts, ask=None: change(FrequencyCoder.predict(self, texts, ask), texts)}


def fitting(fit):
    return {"fit": classmethod(fit)}


def saving(write):
    return {"save": lambda self, folder: (FrequencyCoder.save(self, folder), write(self.shares, folder / "extra.bin"))}


def fit_into_its_folder(cls, task, settings):
    (task.folder / "shares.json").write_text(json.dumps(shares := FrequencyCoder.fit(task, settings).shares))
    vars(coder := cls(shares))["place"] = task.folder
    return coder


BROKEN = {
    "no classmethod": ("fits", "TypeError", {"fit": lambda self, task, settings: self}),
    "returns nothing": ("fits", "returns the trained", fitting(lambda cls, task, settings: None)),
    "eats its task": ("fits", "changed its task", fitting(lambda cls, task, _: cls({task.codes.pop(): 0.5}))),
    "an array": ("gives", "from_dense", changing(lambda s, _: s.dense(s.codes))),
    "one note short": ("gives", "one row for each", changing(lambda s, _: replace(s, notes=s.notes - 1))),
    "NaN": ("gives", "NaN", changing(lambda s, _: replace(s, probability=s.probability * np.nan))),
    "worst first": ("gives", "best first", changing(lambda s, _: replace(s, probability=1 - s.probability))),
    "a code short": ("gives", "more columns", changing(lambda s, _: replace(s, codes=s.codes[1:]))),
    "a code twice": ("gives", "twice", changing(lambda s, _: replace(s, codes=[s.codes[1], *s.codes[1:]]))),
    "lower case": ("gives", "task.codes", changing(lambda s, _: replace(s, codes=[c.lower() for c in s.codes]))),
    "evidence past the end": (
        "gives",
        "offsets",
        changing(lambda s, _: replace(s, evidence=[[Span(0, 10**6)]] * len(s.rows))),
    ),
    "needs a note": ("takes unusual", "IndexError", changing(lambda s, texts: texts[0] and s)),
    "ASCII only": ("takes unusual", "Unicode", changing(lambda s, texts: (" ".join(texts).encode("ascii"), s)[1])),
    "dropout left on": (
        "is repeatable",
        "dropout",
        changing(lambda s, _: replace(s, probability=s.probability * next(FADING))),
    ),
    "sorts its notes": (
        "scores each note alone",
        "in order",
        changing(
            lambda s, texts: Scores.from_dense(s.codes[:1], [np.array([n % 97 / 97]) for n in sorted(map(len, texts))])
        ),
    ),
    "ignores ask": (
        "answers when asked",
        "Pass ask",
        changing(lambda s, _: Scores.from_dense(s.codes[:2], s.dense(s.codes[:2]))),
    ),
    "no variance": (
        "has sound extras",
        "variances",
        {"predict_with_dropout": lambda self, texts, *_: self.predict(texts)},
    ),
    "unseeded": (
        "follows its seed",
        "task.seed",
        fitting(lambda cls, task, _: cls({c: random.random() for c in task.codes})),
    ),
    "pickle": ("saves", "pickle", saving(lambda shares, path: path.write_bytes(pickle.dumps(shares)))),
    "joblib": ("saves", "pickle", saving(joblib.dump)),
    "torch.save": ("saves", "pickle", saving(torch.save)),
    "rounds as it saves": (
        "saves",
        "Save everything",
        {"save": lambda self, folder: FrequencyCoder({c: round(p) for c, p in self.shares.items()}).save(folder)},
    ),
    "leans on the run's folder": (
        "saves",
        "FileNotFoundError",
        fitting(fit_into_its_folder)
        | {"save": lambda self, folder: (folder / "shares.json").symlink_to(self.place / "shares.json")},
    ),
}
FADING = (0.9**step for step in range(100))


@pytest.mark.parametrize("fault", BROKEN)
def test_check_coder_names_the_fault(fault):
    check, cure, members = BROKEN[fault]
    with pytest.raises(AssertionError, match=f"Broken fails the check '{check}.*{cure}"):
        check_coder(type("Broken", (FrequencyCoder,), members))


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """An empty folder to work in, and a registry that forgets what the test adds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ICD_HIER_RUNS", str(tmp_path / "runs"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    registry._registered.cache_clear()
    own_settings.clear()


@pytest.fixture
def module(desk):
    """The name of a copy of the manual's example, which nobody has named before."""
    name = f"mine_{uuid4().hex}"
    shutil.copy(ROOT / "examples/my_model.py", desk / f"{name}.py")
    return name


@pytest.fixture(scope="module")
def corpus():
    return load_corpus("synthetic", profile=Profile.load("test"))


def test_a_saved_model_imports_only_a_class_that_the_user_has_named(icd_hier, desk, module):
    source, name = desk / f"{module}.py", f"{module}:BayesCoder"
    source.write_text(source.read_text() + "\nopen('imported', 'w').close()\nprint('Hello')\n")
    trained = icd_hier("train", name, "--profile=test", "--set=smoothing=0.5", "--out=model", "--json")
    assert json.loads(trained.stdout)["test_macro_auroc"] > 0.5
    assert json.loads((desk / "model/model.json").read_text())["settings"] == {"smoothing": 0.5}
    (run,) = list_runs()
    assert (run["model"], run["state"]) == (name, "finished")
    code = ["code", ROOT / "examples/note.txt", "--top=3", "--format=jsonl", "--model"]
    coded = icd_hier(*code, "model").stdout
    assert len(json.loads(coded)["codes"]) == 3

    # Someone else's model, which came with a file of the same name.
    icd_hier.folder = desk / "download"
    shutil.copytree(desk / "model", icd_hier.folder)
    shutil.copy(source, icd_hier.folder)
    refusal = icd_hier(*code, ".", status=2, PYTHONPATH=".").stderr
    assert f"--trust {name}" in refusal and not (icd_hier.folder / "imported").exists()
    assert icd_hier("--trust", name, *code, ".").stdout == coded


def test_an_entry_point_is_a_model_like_ours(desk, module, corpus):
    (info := desk / f"{module}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[icd_hier.models]\nbayes = {module}:BayesCoder\nt5 = {module}:BayesCoder\n"
    )
    sys.path.append(str(desk))
    assert list(registry.registry())[-1] == "bayes" and registry.entry("t5").is_ours
    assert len(check_coder("bayes")) == 9
    train_coder("bayes", corpus, "model", "test", ["smoothing=2"])
    with pytest.raises(UserError, match=r"setting bayes\.smoothing\. Input should be greater than 0"):
        train_coder("bayes", corpus, "other", "test", ["smoothing=0"])
    registry._registered.cache_clear()
    assert load_coder("model").settings.smoothing == 2


SCRIPT = """
from icd_hier import load_coder, load_corpus, train_coder
notes = load_corpus("synthetic").notes[:60]
train_coder(BayesCoder, notes[["text", "codes"]], "model", "test", ["scheduler=local"])
print(load_coder("model").code(notes["text"][0], top=1)[0]["probability"])
print(notes["text"][0])
"""


def test_a_class_in_a_script_trains_in_a_worker_and_opens_from_a_module(desk, module):
    (desk / "script.py").write_text((desk / f"{module}.py").read_text() + SCRIPT)
    probability, note = subprocess.check_output([sys.executable, "script.py"], text=True).split("\n", 1)
    with pytest.raises(UserError, match="defined in a notebook or a script"):
        load_coder("model")
    registry.register(f"{module}:BayesCoder")
    assert load_coder("model").code(note, top=1)[0]["probability"] == float(probability)


def test_a_run_follows_the_source_of_an_outside_model_and_of_its_helpers(desk, module, corpus):
    source, helper = desk / f"{module}.py", desk / f"{module}_helper.py"
    helper.write_text("LIMITS = [1]\n")
    source.write_text(f"{source.read_text()}\nimport {helper.stem}\n")

    def after(file, old, new, imported=True):
        file.write_text(file.read_text().replace(old, new))
        if imported:
            sys.modules.pop(module, None)
            shutil.rmtree(desk / "__pycache__", ignore_errors=True)
            invalidate_caches()
            registry._registered.cache_clear()
        return Run.plan(f"{module}:BayesCoder", corpus, Profile.load("test")).code

    first = after(source, "", "")
    assert after(source, "# Words are far from", "# Words are hardly") == first
    # The second is of a file that was edited, while the class in memory is still the old one.
    later = [after(helper, "1", "2"), after(source, "+ 1)", "+ 2)", imported=False), after(source, "", "")]
    assert len({first, *later}) == 4


def test_a_model_keeps_its_own_defaults_and_takes_the_rest_from_the_profile(desk):
    @dataclass(frozen=True, kw_only=True)
    class Settings(LoopSettings):
        alpha: float = 1.0
        sizes: list[int] = field(default_factory=lambda: [3])

    name = registry.register(type("Mine", (FrequencyCoder,), {"settings_type": Settings}))
    profile = Profile.load("test", ["Mine.epochs=7"])
    settings = profile.within(name).read(Settings)
    assert (settings.alpha, settings.sizes, settings.epochs) == (1.0, [3], 7) and profile["alpha"] != 1
    assert settings.batch_tokens == profile["batch_tokens"] != LoopSettings.batch_tokens


def test_a_setting_cannot_take_a_name_that_decides_something_else(desk):
    assert all(
        kind.__dataclass_fields__.keys() <= registry.RESERVED for kind in [LabelSettings, DecisionSettings, Placement]
    )
    settings = make_dataclass("Settings", [("min_count", int, 2)])
    with pytest.raises(UserError, match=r"min_count\. Rename it"):
        registry.register(type("Mine", (FrequencyCoder,), {"settings_type": settings}))
