import argparse
from importlib import import_module
from pathlib import Path

import pandas as pd

from experiments.publish import DOCS, markdown, publish

NAMES = (
    "fit",
    "memory",
    "hooks",
    "expansion",
    "sweep",
    "edits",
    "layer_fit",
    "layer_sweep",
    "generate",
    "scale",
    "concepts",
    "calls",
    "commands",
    "text_coverage",
    "verdicts",
)
MANUAL_TABLES = {"sweep", "generate", "layer_fit", "layer_sweep", "verdicts"}
README = Path(__file__).with_name("README.md")

parser = argparse.ArgumentParser(description="Run benchmarks on an otherwise idle machine.")
parser.add_argument("names", nargs="*", metavar="name", help=f"any of {NAMES}; by default all")
parser.add_argument("--publish", action="store_true", help="update the published tables")
options = parser.parse_args()
for name in options.names or NAMES:
    table = pd.DataFrame(import_module(f"experiments.benchmarks.{name}").rows())
    print(f"\n{name}\n{markdown(table)}", flush=True)
    if options.publish:
        publish(DOCS / "benchmarks.md" if name in MANUAL_TABLES else README, name, table)
