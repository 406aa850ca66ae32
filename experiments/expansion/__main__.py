import argparse
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.expansion import directions, protocol, search, shares, tables, texts
from experiments.kept import kept
from experiments.publish import DOCS, markdown, publish
from experiments.reproduction import reference
from experiments.reproduction.protocol import MODELS
from experiments.reproduction.study import Study
from geomhooks import GeometryError
from geomhooks.core import pair_search
from geomhooks.hooks import swap

HERE = Path(__file__).parent
STEPS = (search.inflections, search.meaningless, directions.directions, directions.sentiment)


def measured(study: Study, work: Path) -> dict[str, pd.DataFrame]:
    def once(step: Callable, *arguments: str) -> pd.DataFrame:
        code = (step, protocol, pair_search, pair_search, swap)
        scripts = [Path(inspect.getfile(part)) for part in code]
        label = ", ".join([study.name, step.__name__, *arguments])
        return kept(work, scripts, label, partial(step, study, *arguments))

    found = {step.__name__: once(step) for step in STEPS}
    written = pd.concat(once(texts.texts, name) for name in protocol.WITH_COUNTERPARTS)
    return found | {"curves": shares.curves(written), "equal_share": shares.equal_share(written)}


def benchmark(options: argparse.Namespace) -> None:
    reference.check(options.reference)
    warnings.filterwarnings("ignore", "expand found no other pairs")
    by_model = {
        Path(model).name: measured(Study(model, options.reference), options.work)
        for model in options.models or MODELS
    }
    out = Path("results-expansion") if options.models else HERE / "results"
    out.mkdir(exist_ok=True)
    results = {}
    for name in next(iter(by_model.values())):
        parts = {model: own[name] for model, own in by_model.items()}
        results[name] = pd.concat(parts, names=["model"]).reset_index("model")
        results[name].to_csv(out / f"{name}.csv", index=False, float_format="%.4g")
    for name, table in tables.for_the_manual(results).items():
        print(f"\n{name}\n{markdown(table)}")
        if not options.models:
            page = DOCS / "benchmarks.md" if name == "directions" else HERE / "README.md"
            publish(page, name, table)


parser = argparse.ArgumentParser("python -m experiments.expansion")
parser.add_argument("reference", type=Path, help="the folder of the reproduction's data")
parser.add_argument("--models", nargs="+", metavar="NAME", help="in place of ours")
parser.add_argument("--work", type=Path, default=HERE / "work", help="where finished steps stay")
try:
    benchmark(parser.parse_args())
except (GeometryError, OSError) as error:
    sys.exit(f"Error: {error}")
