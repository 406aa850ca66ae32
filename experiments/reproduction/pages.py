"""The summary tables: in the manual and README.md, or in a summary.md beside other results."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from experiments.publish import DOCS, markdown, publish
from experiments.reproduction import protocol
from experiments.reproduction.claims import Tables, at_target_ratio

README = Path(__file__).with_name("README.md")
MANUAL_TABLES = {"verdicts", "pair-counts"}
VERDICT_LABELS = {"holds": "holds", "fails": "**fails**", "inconclusive": "?"}


def _by_model(table: pd.DataFrame, rows: str | list[str], cell: Callable) -> pd.DataFrame:
    keys = [rows] if isinstance(rows, str) else rows
    cells = table.groupby([*keys, "model"], sort=False).apply(cell).unstack(sort=False)
    return cells.reindex(columns=table.model.unique()).reset_index()


def _verdict(found: pd.DataFrame) -> str:
    row = found.iloc[0]
    word = "**fails**" if row.verdict == "fails" else row.verdict
    return (
        word if pd.isna(row.effect) else f"{word} {row.effect:.3g} [{row.low:.3g}, {row.high:.3g}]"
    )


def _versus_raw(table: pd.DataFrame) -> str:
    better, worse = table.off_target_kl_vs_raw_high < 1, table.off_target_kl_vs_raw_low > 1
    return f"{better.sum()} / {(~better & ~worse).sum()} / {worse.sum()}"


def summaries(tables: Tables) -> dict[str, pd.DataFrame]:
    claims = _by_model(tables["claims"], "claim", _verdict)
    stated = {key: protocol.CLAIMS[key] for key in claims.claim}
    claims["claim"] = [f"{key}. {claim.words}" for key, claim in stated.items()]
    verdicts = _by_model(tables["claims"], "claim", lambda t: VERDICT_LABELS[t.verdict.iloc[0]])
    verdicts["claim"] = claims["claim"]
    effects = [f"{c.effect}. Holds if {c.side} {c.threshold:g}." for c in stated.values()]
    claims.insert(1, "effect", effects)
    controlled = tables["controlled"].query(f"pairs >= {protocol.LEAST_PAIRS}")
    counted = controlled.query("method == 'metric'").assign(concepts="better / unclear / worse")
    measured = tables["measurement"].query("matching")
    verbs = tables["verbs"].groupby("model", sort=False).apply(at_target_ratio).reset_index()
    top = tables["top_tokens"].query("method == 'metric'")
    return {
        "verdicts": verdicts,
        "claims": claims,
        "carry-over": _by_model(controlled, "method", lambda t: t.change.median()),
        "versus-raw": _by_model(counted, "concepts", _versus_raw),
        "verbs": _by_model(verbs, ["concept", "method"], lambda t: t.off_target_kl.iloc[0]),
        "languages": _by_model(
            measured,
            "concept",
            lambda t: "{auroc:.2f} ({pairs} pairs, p = {p_value:.2g})".format(**t.iloc[0]),
        ),
        "top-tokens": _by_model(
            top[top.prompt == protocol.PROMPTS[0]],
            "alpha",
            lambda t: f"`{t.top.iloc[0].split(', ')[0]}`",
        ),
        "sensitivity": _by_model(
            tables["sensitivity"], ["factor", "level"], lambda t: t.off_target_kl_vs_raw.median()
        ),
        "pair-counts": _by_model(
            tables["pair_counts"].query("method == 'metric'"),
            "training_pairs",
            lambda t: f"{t.change.median():.2f}; {t.off_target_kl_vs_raw.median():.2f}",
        ),
    }


def write(tables: Tables, out: Path, manual: bool) -> None:
    found = summaries(tables)
    # The null moves nothing, so it has no costs at equal effect.
    for name in ("versus-raw", "verbs", "sensitivity", "pair-counts"):
        found[name] = found[name].drop(columns=protocol.NULL, errors="ignore")
    print(markdown(found["claims"]))
    if manual:
        for name, table in found.items():
            publish(DOCS / "reproduction.md" if name in MANUAL_TABLES else README, name, table)
    else:
        sections = (f"## {name}\n\n{markdown(table)}\n" for name, table in found.items())
        (out / "summary.md").write_text("\n".join(sections), "utf-8")
