"""How well contrasts from 8 + 8 sentences read other sentences, and steer generated text."""

import argparse
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.publish import markdown, publish
from geomhooks import (
    Experiment,
    RepresentationGeometry,
    Results,
    activations,
    builtin_contexts,
    separation,
)

MODEL = "HuggingFaceTB/SmolLM2-135M"
BUILDING = 8
SHIFTS = (8, 15)  # The defaults of `geomhooks steer`.


def has(pattern: str, times: int = 1) -> Callable[[list[str]], list[bool]]:
    return lambda texts: [len(re.findall(pattern, text.lower())) >= times for text in texts]


MEDICAL = (
    r"\b(patient|doctor|physician|nurs|surg|hospital|clinic|medic|diagnos|symptom|treatment|therap"
    r"|disease|infect|cancer|tumo|blood|drug|dose|vaccin|antibiot|fever|pain\b|lung|kidney|wound)"
)
SPANISH = r"\b(el|la|los|las|de|del|que|en|un|una|por|con|para|se|su|es|y)\b"
# Each contrast's lo texts, hi texts and scorer.
CONTRASTS: dict[str, tuple[str, str, str | Callable[[list[str]], list[bool]]]] = {
    "sentiment": (
        "negative",
        "positive",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE",
    ),
    "medicine": ("everyday", "medicine", has(MEDICAL)),
    "Spanish": ("everyday", "spanish", has(SPANISH, times=2)),
    "questions": ("everyday", "questions", has(r"\?")),
}


def with_interval(row: pd.Series, column: str) -> str:
    return f"{row[column]:.2f} [{row[f'{column}_low']:z.2f}, {row[f'{column}_high']:.2f}]"


def steering_rows(name: str, results: Results) -> Iterator[dict[str, str]]:
    summary = results.text_summary
    for advice in results.recommendations.itertuples():
        row = {"Contrast": name, "Method": f"`{advice.method}`"}
        row["Unedited"] = f"{summary.score.iloc[0]:.2f}"
        for _, cell in summary[summary.method == advice.method].iterrows():
            row[f"Shift {cell['shift']:g}"] = (
                f"{with_interval(cell, 'score')}, {cell.perplexity_ratio:.1f}x"
            )
        chosen = "" if pd.isna(advice.shift) else f" at {advice.shift:g}"
        yield row | {"Verdict": advice.verdict + chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a folder for the results and their texts")
    parser.add_argument("--publish", action="store_true", help="update this benchmark's README.md")
    options = parser.parse_args()

    texts = tomllib.loads(Path(__file__).with_name("texts.toml").read_text("utf-8"))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    geometry = RepresentationGeometry.from_hf(model, tokenizer)
    reading = []
    steering: list[dict[str, str]] = []
    for name, (lo_name, hi_name, scorer) in CONTRASTS.items():
        sides = texts[lo_name], texts[hi_name]
        lo, hi = (activations(model, geometry, side, tokenizer, pool="mean") for side in sides)
        contrast = geometry.contrast(lo[:BUILDING], hi[:BUILDING], name)
        row = separation(geometry, [contrast], lo[BUILDING:], hi[BUILDING:]).iloc[0]
        reading.append(
            {"Contrast": name, "Gap": contrast.gap, "AUROC": with_interval(row, "auroc")}
            | {"95% of random directions are under": row.null_high, "p": row.p_value}
        )
        results = Experiment({name: contrast}, builtin_contexts(), shifts=SHIFTS).generate(
            model,
            tokenizer,
            prompts=64,
            new_tokens=24,
            scorers={"score": scorer},
            effect="score",
            geometry=geometry,
            out=options.out and options.out / name,
        )
        steering += steering_rows(name, results)

    for slot, rows in {"reading": reading, "steering": steering}.items():
        print(markdown(pd.DataFrame(rows)), end="\n\n")
        if options.publish:
            publish(Path(__file__).with_name("README.md"), slot, pd.DataFrame(rows))


if __name__ == "__main__":
    main()
