"""A model from outside the package: naive Bayes on words. docs/your-model.md walks through it."""

import json
import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Gt
from scipy.special import expit

from icd_hier import Scores


@dataclass(frozen=True)
class BayesSettings:
    smoothing: Annotated[float, Gt(0)] = 0.1


def words_of(text):
    return sorted(set(re.findall(r"\w+", text.lower())))


@dataclass
class BayesCoder:
    """Each word of a note adds its log odds ratio to each code's prior log odds."""

    settings_type = BayesSettings
    codes: list[str]
    words: dict[str, int]
    prior: np.ndarray
    weights: np.ndarray  # words by codes

    @classmethod
    def fit(cls, task, settings):
        notes = [words_of(text) for text in task.train.texts]
        words = {word: row for row, word in enumerate(sorted(set().union(*notes)))}
        gold = np.array([np.isin(task.codes, codes) for codes in task.train.codes])
        seen, together = np.zeros((len(words), 1)), np.zeros((len(words), len(task.codes)))
        for note, has_code in zip(notes, gold, strict=True):
            rows = [words[word] for word in note]
            seen[rows] += 1
            together[rows] += has_code
        extra = settings.smoothing
        prior = np.log((gold.sum(0) + extra) / ((~gold).sum(0) + extra))
        return cls(list(task.codes), words, prior, np.log((together + extra) / (seen - together + extra)) - prior)

    def predict(self, texts, ask=None):
        known = ([self.words[word] for word in words_of(text) if word in self.words] for text in texts)
        # Words are far from independent, so their sum is damped.
        odds = (self.prior + self.weights[rows].sum(0) / np.sqrt(len(rows) + 1) for rows in known)
        return Scores.from_dense(self.codes, map(expit, odds), ask)

    def save(self, folder):
        (folder / "names.json").write_text(json.dumps([self.codes, self.words]))
        np.savez(folder / "weights.npz", prior=self.prior, weights=self.weights)

    @classmethod
    def load(cls, folder, settings):
        with np.load(folder / "weights.npz") as arrays:
            return cls(*json.loads((folder / "names.json").read_text()), **arrays)
