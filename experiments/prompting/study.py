"""Generates and judges one model's replies. Each table is stored, so a stopped run resumes."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.prompting.baselines import SETTINGS, Baselines
from experiments.prompting.concepts import Concept, read_concepts, read_table
from experiments.prompting.generation import Job, Subject
from experiments.prompting.judges import Judges
from geomhooks import CalibratedEdit, calibrate_steering
from geomhooks.data.questions import Question
from geomhooks.experiment.capability import has_answer

WORK_DIRECTORY = Path(__file__).with_name("work")
UNEDITED, CALIBRATED = "unedited", "calibrated"
_QUESTION_COUNT, _ANSWER_TOKENS = 5, 24  # For each concept

type JobFactory = Callable[[Any, Concept, str], Job]


class Study:
    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self.directory = WORK_DIRECTORY / model_name.rpartition("/")[2]
        self.directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.model_name)

    @cached_property
    def judges(self) -> Judges:
        def generate() -> pd.DataFrame:
            requests = sum(read_table("requests").values(), [])
            texts = self.subject.generate(list(map(Job, requests)))
            return pd.DataFrame({"request": requests, "text": texts})

        return Judges(dict(self.load_or_compute("general", generate).values))

    def load_or_compute(self, name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        if not (path := self.directory / f"{name}.parquet").exists():
            compute().to_parquet(path)
        return pd.read_parquet(path)

    def measure(
        self, name: str, trials: Sequence[tuple[Any, Concept]], create_job: JobFactory
    ) -> pd.DataFrame:
        """The judged replies to each concept's requests, under the setting that it comes with."""

        def compute() -> pd.DataFrame:
            # A batch reads each distinct prompt once, so concepts with equal requests are adjacent.
            ordered = sorted(trials, key=lambda trial: (trial[1].requests, trial[1].name))
            keys = [(setting, c, request) for setting, c in ordered for request in c.requests]
            jobs = [create_job(*key) for key in keys]
            texts = self.subject.generate(jobs)
            rows = [(str(setting), concept.name, request) for setting, concept, request in keys]
            replies = pd.DataFrame(rows, columns=["setting", "concept", "request"])
            return self.judges.judge(replies.assign(text=texts), [c for _, c in trials])

        return self.load_or_compute(name, compute)

    def measure_baseline(
        self, name: str, baselines: Baselines, method: str, trials: Sequence[tuple[Any, Concept]]
    ) -> pd.DataFrame:
        replies = self.measure(f"{name} {method}", trials, partial(baselines.create_job, method))
        return replies.assign(method=method)

    def tune_baselines(self, methods: Sequence[str]) -> pd.DataFrame:
        """Each method's success under each of its settings, by kind, on the tuning concepts."""
        concepts = read_concepts("tuning")
        baselines = Baselines(self.subject, concepts)
        tables = [
            self.measure_baseline("tuning", baselines, m, list(product(SETTINGS[m], concepts)))
            for m in methods
        ]
        return pd.concat(tables).pivot_table("success", ["method", "setting"], "kind")

    def calibrate(self, name: str, words: Sequence[str], suppress: bool = False) -> CalibratedEdit:
        """The edit from `calibrate_steering` at its defaults. Its time is stored beside it."""
        if not (path := self.directory / f"{name}.safetensors").exists():
            subject, start = self.subject, time.perf_counter()
            concept = subject.geometry.concept_from_words(words, name)
            edit = calibrate_steering(subject.model, concept, subject.tokenizer, suppress=suppress)
            path.with_suffix(".seconds").write_text(f"{time.perf_counter() - start:.1f}")
            edit.save(path)
        return CalibratedEdit.load(path)

    def calibrate_all(self, concepts: Sequence[Concept]) -> dict[str, CalibratedEdit]:
        return {c.name: self.calibrate(c.name, c.words, c.is_suppressed) for c in concepts}

    def compare(self, concepts: Sequence[Concept], tuning: pd.DataFrame) -> pd.DataFrame:
        """The judged replies: unedited, calibrated, and under each baseline in `tuning`."""
        edits = self.calibrate_all(concepts)
        factories: dict[str, JobFactory] = {
            CALIBRATED: lambda _, concept, request: Job(request, edits[concept.name]),
            UNEDITED: lambda _, concept, request: Job(request),
        }
        tables = [
            self.measure(f"report {name}", [("", c) for c in concepts], factory).assign(method=name)
            for name, factory in factories.items()
        ]
        baselines = Baselines(self.subject, concepts)
        for method in tuning.index.unique("method"):
            settings = select_settings(tuning.loc[method], SETTINGS[method])
            trials = [(settings[concept.kind], concept) for concept in concepts]
            tables.append(self.measure_baseline("report", baselines, method, trials))
        return pd.concat(tables, ignore_index=True)

    def measure_capability(
        self, edits: Mapping[str, CalibratedEdit], questions: Sequence[Question]
    ) -> pd.DataFrame:
        """Each concept's edit on a few of the `questions` that the model knows."""

        def compute() -> pd.DataFrame:
            replies = self.subject.generate([Job(q.question) for q in questions], _ANSWER_TOKENS)
            known = [q for q, r in zip(questions, replies, strict=True) if has_answer(r, q.answer)]
            repeated = [concept for concept in edits for _ in range(_QUESTION_COUNT)]
            keys = sorted(zip(cycle(known), repeated), key=lambda key: key[0])
            jobs = [Job(question.question, edits[concept]) for question, concept in keys]
            texts = self.subject.generate(jobs, _ANSWER_TOKENS)
            return pd.DataFrame(
                (concept, question, text, has_answer(text, answer))
                for ((question, answer), concept), text in zip(keys, texts, strict=True)
            ).set_axis(["concept", "question", "text", "kept"], axis=1)

        return self.load_or_compute("capability", compute)


def select_settings(success: pd.DataFrame, settings: Sequence[Any]) -> dict[str, Any]:
    """Each kind's best setting. A kind has few replies, so success on all kinds counts equally."""
    scores = success.add(success.mean(axis=1), axis=0)
    by_label = {str(setting): setting for setting in settings}
    return {str(kind): by_label[label] for kind, label in scores.idxmax().items()}
