"""The methods `expanded` and `metric` on the next token, at an equal held-out effect."""

from itertools import product

from experiments.expansion import protocol
from experiments.expansion.protocol import Rows
from experiments.reproduction.protocol import FEW_CONTEXTS
from experiments.reproduction.study import Study
from geomhooks import Results, builtin_concepts

METHODS = ("metric", "expanded")
COLUMNS = ["concept", "method", "kl", "off_target_kl", "found_share"]


def _run(study: Study, concepts: dict, **options: object) -> Results:
    experiment = study.experiment(concepts, FEW_CONTEXTS, methods=METHODS, shifts=[1], **options)
    return experiment.run(study.model, study.tokenizer, geometry=study.geometry)


def directions(study: Study) -> Rows:
    """Nested training sets against fixed held-out pairs. An unmatched method gets no values."""
    train, held = {}, {}
    for (name, listed), draw in product(
        protocol.reported(study).items(), range(protocol.DIRECTION_DRAWS)
    ):
        pairs = protocol.shuffled(listed, "directions", name, draw)
        test = pairs[: min(protocol.MOST_HELD_OUT, len(pairs) // 2)]
        rest = protocol.apart_from(test, pairs)
        for count in protocol.PAIR_COUNTS:
            if count <= len(rest):
                key = f"{name}:{count}:{draw}"
                train[key], held[key] = rest[:count], test
    matched = _run(study, train, held_out=held).matched[COLUMNS].set_index(["concept", "method"])
    every_row = matched.reindex(list(product(train, METHODS))).reset_index()
    for row in every_row.to_dict("records"):
        name, count, draw = row["concept"].split(":")
        yield {"given": int(count), "draw": int(draw)} | row | {"concept": name}


def sentiment(study: Study) -> Rows:
    """A concept that has far more words than any list."""
    results = _run(study, {"sentiment": builtin_concepts()["sentiment"]})
    yield from results.matched[COLUMNS].to_dict("records")
