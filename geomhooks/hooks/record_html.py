"""A recording as HTML: coloured text for the head, and a heat map for layers."""

from html import escape

import pandas as pd

from geomhooks.core.display import NO_MATHJAX_CLASS, escape_control_characters

_MAX_TOKENS = 2000
_MAX_CELLS = 20_000
_PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><title>Readings</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<body style="font-family:system-ui,sans-serif">{}</body></html>'
)
_CELL_STYLE = "padding:1px 4px;white-space:pre;font-weight:normal;text-align:center"


def render_recording(frame: pd.DataFrame, as_page: bool = False) -> str:
    """One section for each concept of a `Record.frame()`."""
    # A classifier that pools has one reading for a whole text, and no token.
    frame = frame.assign(token=frame.token.where(frame.token_id >= 0, frame.text))
    render = _render_heat_maps if "layer" in frame else _render_texts
    sections = (render(str(name), rows) for name, rows in frame.groupby("concept", sort=False))
    html = f'<div class="{NO_MATHJAX_CLASS}">{"".join(sections)}</div>'
    return _PAGE.format(html) if as_page else html


def pivot_layers(rows: pd.DataFrame) -> pd.DataFrame:
    """One text's readings by layer and token. A position that was run again keeps its last."""
    rows = rows.drop_duplicates(["layer", "position"], keep="last")
    return rows.pivot(index="layer", columns=["position", "token"], values="reading").sort_index(
        axis=1
    )


def _render_texts(name: str, rows: pd.DataFrame) -> str:
    scale = rows.reading.abs().max() or 1
    html = _render_legend(name, scale, len(rows), _MAX_TOKENS)
    for _, row in rows.head(_MAX_TOKENS).groupby("row"):
        starts_text = row.position.diff() <= 0
        spans = (
            f"{'<br>' * is_start}<span {_format_colour(value, scale)}>{_escape_token(token)}</span>"
            for is_start, token, value in zip(starts_text, row.token, row.reading, strict=True)
        )
        html += f'<div style="white-space:pre-wrap">{"".join(spans)}</div>'
    return html


def _render_heat_maps(name: str, rows: pd.DataFrame) -> str:
    # The first position is an attention sink. Its readings would leave all others colourless.
    typical = rows.reading[rows.position > 0] if rows.position.any() else rows.reading
    scale, layer_count = typical.abs().quantile(0.99) or 1, rows.layer.nunique()
    max_tokens = max(1, _MAX_CELLS // layer_count)
    html = _render_legend(name, scale, len(rows) // layer_count, max_tokens)
    for _, text in rows.head(max_tokens * layer_count).groupby("text_id"):
        table = pivot_layers(text)[::-1]
        tokens = "".join(f'<th style="{_CELL_STYLE}">{_escape_token(t)}</th>' for _, t in table)
        lines = [f'<tr><th style="{_CELL_STYLE}">layer</th>{tokens}</tr>']
        for layer, values in table.iterrows():
            cells = "".join(f"<td {_format_colour(value, scale)}></td>" for value in values)
            lines.append(f'<tr><th style="{_CELL_STYLE}">{layer}</th>{cells}</tr>')
        html += (
            '<div style="overflow-x:auto;margin:4px 0 12px">'
            f'<table style="border-collapse:collapse;font-size:12px">{"".join(lines)}</table></div>'
        )
    return html


def _render_legend(name: str, scale: float, token_count: int, max_tokens: int) -> str:
    legend = f"blue -{scale:.3g}, orange +{scale:.3g}"
    if token_count > max_tokens:
        legend += f"; the first {max_tokens} of {token_count} tokens"
    return f"<b>{escape(name)}</b> <small>{legend}</small>"


def _format_colour(value: float, scale: float) -> str:
    rgb, alpha = "230,159,0" if value > 0 else "0,114,178", 0.7 * min(abs(value) / scale, 1)
    return f'title="{value:.3g}" style="background:rgba({rgb},{alpha:.2f})"'


def _escape_token(token: str) -> str:
    return escape(escape_control_characters(token))
