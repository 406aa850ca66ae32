"""The experiments that edit nothing: subspaces, orthogonality, measurement, and categories."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.stats import ortho_group, rankdata

from experiments.reproduction import protocol, reference
from experiments.reproduction.study import Study
from geomhooks import Measurement, activations, separation

Rows = Iterator[dict[str, Any]]


def subspace(study: Study) -> Rows:
    """A pair is left out together with every pair that shares a token with it."""
    geometry, rng = study.geometry, np.random.default_rng(protocol.SEED)
    lo, hi = rng.integers(geometry.basis.d_vocab, size=(2, protocol.RANDOM_PAIRS))
    for name, concept in study.concepts.items():
        rests = [study.without(name, set(pair)) for pair in concept.pairs]
        others = [geometry.concept(rest) for rest in rests if rest]
        row = {"concept": name, "pairs": len(concept.pairs)}
        if others:
            units = torch.stack([other.dual.raw / other.whitened.norm() for other in others])
            readings = geometry.logit_bias(geometry.intervention(units)).cpu().numpy()
            tested = np.array(
                [pair for pair, rest in zip(concept.pairs, rests, strict=True) if rest]
            )
            own = np.diff(np.take_along_axis(readings, tested, 1))
            null = readings[:, hi] - readings[:, lo]
            row |= {"projection": own.mean(), "null_std": null.std(), "auroc": (own > null).mean()}
        yield row


def orthogonality(study: Study) -> Rows:
    geometry, concepts = study.geometry, study.claimed
    g = Measurement.stack([concept.measurement for concept in concepts.values()])
    random = Measurement.stack(
        [
            geometry.random_concepts(len(concept.pairs), draws=1, seed=protocol.SEED + number)[0]
            for number, concept in enumerate(concepts.values())
        ]
    )
    rotation = torch.tensor(ortho_group.rvs(geometry.basis.d_model, random_state=protocol.SEED))
    turned = geometry.measurement(g.raw @ rotation.to(g.raw))
    cosines = {
        "causal": geometry.cosine(g[:, None], g),
        "euclidean": geometry.raw_cosine(g[:, None], g),
        "rotated": geometry.cosine(turned[:, None], turned),
        "random_causal": geometry.cosine(random[:, None], random),
        "random_euclidean": geometry.raw_cosine(random[:, None], random),
    }
    for (i, a), (j, b) in itertools.combinations(enumerate(concepts), 2):
        yield {"concept": a, "other": b} | {kind: c[i, j].item() for kind, c in cosines.items()}


def measurement(study: Study) -> Rows:
    for languages, (matching, *sides) in protocol.LANGUAGES.items():
        lo, hi = (
            activations(
                study.model,
                study.geometry,
                reference.paired(
                    study.folder, languages, side, protocol.RECORDS, protocol.PER_RECORD
                ),
                study.tokenizer,
                max_tokens=protocol.TOKENS,
            )
            for side in sides
        )
        table = separation(
            study.geometry, list(study.concepts.values()), lo, hi, seed=protocol.SEED
        )
        for row in table.to_dict("records"):
            sizes = {
                "n": len(lo.raw) + len(hi.raw),
                "pairs": len(study.concepts[row["concept"]].pairs),
            }
            yield {"contexts": languages, "matching": row["concept"] == matching, **sizes, **row}


def assumption(study: Study) -> Rows:
    """Pearson's correlation of two readings is their metric cosine, so ranks are used as well."""
    geometry, rng = study.geometry, np.random.default_rng(protocol.SEED)
    tokens = geometry.unembeddings(rng.permutation(geometry.basis.d_vocab)[:10_000].tolist())
    for names in (("male - female", "English - French"), ("verb - 3pSg", "verb - Ving")):
        a, b = (study.concepts[name] for name in names)
        ranks = []
        for concept in (a, b):
            weights = rng.standard_exponential((400, len(concept.pairs)))
            weights[0] = 1  # the estimate; the other rows resample the pairs
            raw = concept.differences.raw
            duals = geometry.dual(geometry.measurement(torch.tensor(weights).to(raw) @ raw))
            ranks.append(rankdata((duals[:, None] @ tokens).cpu(), axis=1))
        rho = np.array([np.corrcoef(x, y)[0, 1] for x, y in zip(*ranks, strict=True)])
        low, high = rho[0] + np.quantile(rho[1:], [0.025, 0.975]) - np.median(rho[1:])
        biases = torch.stack([geometry.logit_bias(concept.dual) for concept in (a, b)])
        yield {
            "concept": a.name,
            "other": b.name,
            "cosine": geometry.cosine(a.measurement, b.measurement).item(),
            "pearson": biases.corrcoef()[0, 1].item(),
            "pearson_of_squares": (biases - biases.mean(1, True)).square().corrcoef()[0, 1].item(),
            "spearman": rho[0],
            "spearman_low": low,
            "spearman_high": high,
        }


def categories(study: Study) -> Rows:
    geometry = study.geometry
    for name, words in protocol.CATEGORIES.items():
        tokens = [f" {word}" for word in words.split()]
        if geometry.screen(list(itertools.pairwise(tokens)))[1]:
            continue
        shape = geometry.categorical(geometry.unembeddings(tokens))
        null = geometry.categorical_null(len(tokens), seed=protocol.SEED)
        low, median, high = np.quantile([x.distance_spread for x in null], [0.025, 0.5, 0.975])
        yield {
            "category": name,
            "vertices": len(tokens),
            "simplex": shape.is_simplex,
            "regular": shape.is_regular_simplex,
            "spread": shape.distance_spread,
            "null_spread": median,
            "null_low": low,
            "null_high": high,
            "null_simplex": np.mean([x.is_simplex for x in null]),
        }
