import argparse
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from experiments.prompting import tables, topic_control
from experiments.prompting.baselines import SETTINGS
from experiments.prompting.concepts import read_concepts
from experiments.prompting.study import Study
from experiments.publish import DOCS, markdown, publish
from geomhooks import read_questions

README = Path(__file__).with_name("README.md")
MANUAL_TABLES = {"prompting"}
SAMPLE_KINDS = ("topic", "name")  # Their first reported concepts run on the largest model.


def create_tables(topic_directory: Path) -> Iterator[tuple[str, Iterable[tables.Row]]]:
    studies = {size: Study(f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("135M", "360M")}
    concepts = read_concepts("report")
    tuning = {"135M": studies["135M"].tune_baselines(list(SETTINGS))}
    retuned = studies["360M"].tune_baselines(["prompt", "Jacobian lens"])
    tuning["360M"] = retuned.combine_first(tuning["135M"])
    success = {"135M": tuning["135M"].mean(axis=1), "360M": retuned.mean(axis=1)}
    yield "baselines", pd.DataFrame(success).reset_index().to_dict("records")

    replies = {size: study.compare(concepts, tuning[size]) for size, study in studies.items()}
    questions = read_questions(README.with_name("questions.csv"))
    capability = {
        size: study.measure_capability(study.calibrate_all(concepts), questions)
        for size, study in studies.items()
    }
    yield "prompting", tables.summarize_models(replies, capability)
    yield "kinds", tables.compare_kinds(replies)
    firsts = {concept.kind: concept for concept in reversed(concepts)}
    requests = {concept.name: concept.requests[0] for concept in reversed(firsts.values())}
    yield "examples", tables.select_examples(replies["360M"], requests)
    yield "judges", tables.check_judges(pd.read_csv(README.with_name("labels.csv")))

    largest = Study("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    largest.judges = studies["360M"].judges
    sample = [firsts[kind] for kind in SAMPLE_KINDS]
    replies["1.7B"] = largest.compare(sample, tuning["360M"].loc[["prompt"]])
    yield "methods", tables.compare_methods(replies)
    directories = {size: study.directory for size, study in studies.items()}
    yield "calibrations", tables.describe_calibrations(directories, {c.name for c in concepts})
    yield "topics", topic_control.compare_methods(topic_directory)


parser = argparse.ArgumentParser("python -m experiments.prompting")
parser.add_argument("topics", type=Path, help="FUDGE's topic_data directory")
parser.add_argument("--publish", action="store_true", help="update the published tables")
options = parser.parse_args()
warnings.filterwarnings("ignore", "No edit for")
for name, rows in create_tables(options.topics):
    table = pd.DataFrame(rows)
    print(f"\n{name}\n{markdown(table)}", flush=True)
    if options.publish:
        publish(DOCS / "benchmarks.md" if name in MANUAL_TABLES else README, name, table)
