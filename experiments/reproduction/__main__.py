import argparse
import sys
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import pandas as pd

from experiments.kept import kept
from experiments.reproduction import (
    claims,
    figures,
    pages,
    protocol,
    reading,
    reference,
    regression,
    steering,
)
from experiments.reproduction.study import Study
from geomhooks import GeometryError

HERE = Path(__file__).parent
STEPS = (
    reading.subspace,
    reading.orthogonality,
    reading.measurement,
    reading.assumption,
    reading.categories,
    steering.top_tokens,
    steering.arrows,
    steering.controlled,
    steering.verbs,
    steering.sensitivity,
    steering.pair_counts,
)
MEASURING = ("protocol", "reference", "study", "reading", "steering", "regression")
SCRIPTS = [HERE / f"{name}.py" for name in MEASURING]


def reproduce(options: argparse.Namespace) -> None:
    reference.check(options.reference)
    once = partial(kept, options.work, SCRIPTS)
    parts: dict[str, list[pd.DataFrame]] = {}
    for model in options.models or [*protocol.MODELS, protocol.NULL]:
        name, _, revision = model.partition("@")
        study = Study(name, options.reference, revision or None, options.device)
        tables = {
            step.__name__: once(f"{model}, {options.device}, {step.__name__}", partial(step, study))
            for step in STEPS
        }
        tables["claims"] = pd.DataFrame(claims.judged(tables))
        for key, table in tables.items():
            table.insert(0, "model", Path(model).name)
            parts.setdefault(key, []).append(table)
    whole = {key: pd.concat(tables, ignore_index=True) for key, tables in parts.items()}
    out = options.out or Path("results-reproduction" if options.models else HERE / "results")
    out.mkdir(parents=True, exist_ok=True)
    if not options.models:
        measure = partial(regression.tolerances, options.reference)
        once("tolerances", measure).to_csv(out / "tolerances.csv", index=False)
    for key, table in whole.items():
        table.to_csv(out / f"{key}.csv", index=False, float_format="%.4g")

    figures.draw(whole, out)
    pages.write(whole, out, manual=out == HERE / "results")


parser = argparse.ArgumentParser("python -m experiments.reproduction")
parser.add_argument("reference", type=Path, help="the folder of the authors' data")
parser.add_argument("--fetch", action="store_true", help="only fetch that data, into that folder")
parser.add_argument("--models", nargs="+", metavar="NAME[@REVISION]", help="in place of ours")
parser.add_argument("--device", default="cpu")
parser.add_argument("--out", type=Path, help="where tables and figures go")
parser.add_argument("--work", type=Path, default=HERE / "work", help="where finished steps stay")
arguments = parser.parse_args()
try:
    reference.fetch(arguments.reference) if arguments.fetch else reproduce(arguments)
except (GeometryError, OSError, CalledProcessError) as error:
    sys.exit(f"Error: {error}")
