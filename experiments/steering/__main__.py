import argparse
import sys
from pathlib import Path

import pandas as pd
import torch

from experiments.reproduction import reference
from experiments.steering import chat, pages, protocol, tables, tuning
from experiments.steering.bench import Bench
from geomhooks import GeometryError

HERE = Path(__file__).parent


def measured(data: Path, work: Path, retune_baselines: bool) -> dict[str, pd.DataFrame]:
    bench = Bench(protocol.GPT2, data, work)
    searches = [tuning.Search(bench, target) for target in protocol.SIDES]
    chosen = {search.target: search.tune(retune_baselines) for search in searches}
    rows = {
        "tuning": tables.tabulate_trials(*searches),
        "sentiment": tables.tabulate_sentiment(bench, chosen),
        "misses": tables.tabulate_misses(bench, chosen),
        "samples": tables.tabulate_samples(bench, chosen),
    }
    found = {name: pd.DataFrame(table) for name, table in rows.items()}
    replies = pd.concat(chat.replies(Bench(protocol.CHAT_MODEL, data, work)))
    return found | {"chat": chat.summary(replies), "chat_samples": chat.samples(replies)}


parser = argparse.ArgumentParser("python -m experiments.steering")
parser.add_argument("reference", type=Path, help="the folder that holds sentiment_prompts")
parser.add_argument("--work", type=Path, default=HERE / "work", help="where finished texts stay")
parser.add_argument("--retune", action="store_true", help="search the baselines' settings again")
arguments = parser.parse_args()
try:
    reference.check(arguments.reference)
    with torch.no_grad():
        results = measured(arguments.reference, arguments.work, arguments.retune)
    (HERE / "results").mkdir(exist_ok=True)
    for key, result in results.items():
        result.to_csv(HERE / "results" / f"{key}.csv", index=False, float_format="%.4g")
    pages.write(results)
except (GeometryError, OSError) as error:
    sys.exit(f"Error: {error}")
