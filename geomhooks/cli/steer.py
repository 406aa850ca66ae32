"""The `steer` command, which continues one prompt under a calibrated edit or at several shifts."""

__lazy_modules__ = ["geomhooks", "geomhooks.data.chat_template", "geomhooks.experiment.preview"]

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from geomhooks import (
    Guide,
    RepresentationGeometry,
    Steer,
    read_contexts,
    read_contrast,
    suggest_words,
)
from geomhooks.cli import options, output
from geomhooks.cli.steer_calibrated import compare_with_prompt
from geomhooks.cli.steer_targets import ContrastTarget, PairTarget, Target, WordTarget
from geomhooks.core.display import format_layers
from geomhooks.core.errors import GeometryError, validate_ridge
from geomhooks.data.chat_template import ChatOptions
from geomhooks.experiment.methods import create_layer_edit
from geomhooks.experiment.preview import Previewer

# Guide works at shifts of 8 to 16, where Steer would loop.
_GUIDE_SHIFTS, _STEER_SHIFTS = "-15,-8,8,15", "-4,2,4,8"
# A topic needs more tokens to appear than a choice between two words does.
_NEW_TOKENS = {"head": 24, "layers": 64}
_CalibrationOption = partial(typer.Option, rich_help_panel="Calibrated edits")


def steer_prompt(
    model_name: options.Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    words: options.Words = None,
    about: Annotated[
        str | None, typer.Option(help="A description, for which the model suggests the words.")
    ] = None,
    concept: Annotated[str | None, typer.Option(help=options.CONCEPT_HELP)] = None,
    name: options.Name = None,
    contrast: Annotated[
        Path | None,
        typer.Option(help="A file of texts with a label column, or with a column for each side."),
    ] = None,
    label: Annotated[str | None, typer.Option(help="The label column of --contrast.")] = None,
    lo: Annotated[
        str | None,
        typer.Option(help="A file of texts to steer away from, or their label in --contrast."),
    ] = None,
    hi: Annotated[
        str | None,
        typer.Option(help="A file of texts to steer towards, or their label in --contrast."),
    ] = None,
    pool: Annotated[
        Literal["mean", "last"],
        typer.Option(help="Whether a contrast reads each text's mean activation, or its last."),
    ] = "mean",
    site: Annotated[
        Literal["head", "layers"] | None,
        typer.Option(
            help="The head changes the choice of words. Layers change what a text is about.",
            show_default="layers with --words or --layers, and otherwise head",
        ),
    ] = None,
    layers: options.Layers = None,
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    column: options.Column = None,
    text_header: options.TextHeader = None,
    text_encoding: options.TextEncoding = "utf-8",
    shifts: Annotated[
        str | None,
        typer.Option(
            help="The strengths to try, with commas between. Negative ones steer backwards.",
            show_default=f"{_GUIDE_SHIFTS}; {_STEER_SHIFTS} with --unguarded; "
            f"{WordTarget.layer_shifts} for words at layers",
        ),
    ] = None,
    unguarded: Annotated[
        bool,
        typer.Option(
            "--unguarded", help="Use Steer, the exact edit, in place of Guide. Its text may loop."
        ),
    ] = False,
    suppress: Annotated[
        bool, _CalibrationOption("--suppress", help="Keep the words out of the text instead.")
    ] = False,
    strength: Annotated[
        float | None, _CalibrationOption(min=0, help="What multiplies the edit. By default, 1.")
    ] = None,
    instruction: Annotated[
        str | None,
        _CalibrationOption(help="The prompt to compare with. By default, it names the subject."),
    ] = None,
    out: Annotated[Path | None, _CalibrationOption(help="A file to save the edit in.")] = None,
    overwrite: Annotated[
        bool, _CalibrationOption("--overwrite", help="Replace that file.")
    ] = False,
    chat: options.Chat = False,
    system_prompt: options.SystemPrompt = None,
    template_args: options.TemplateArgs = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many tokens to generate.", show_default="24, or 64 at layers"
        ),
    ] = None,
    exact: options.Exact = False,
    screen: options.Screen = False,
    ridge: options.Ridge = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    device_map: options.DeviceMap = None,
    dtype: options.Dtype = "float32",
    as_json: options.Json = False,
) -> None:
    """Show greedy text under an edit, beside the unedited text.

    For --words or --about, the edit is calibrated, and is also compared with a prompt. For other
    concepts, or with --shifts or --site, it is applied at several shifts.
    """
    ridge, template_variables = validate_ridge(ridge), options.parse_template_args(template_args)
    layer_indices = options.parse_layers(layers)
    has_words = words is not None or about is not None
    is_calibrated = has_words and shifts is site is None
    if not is_calibrated and (suppress or strength is not None or instruction or out):
        raise GeometryError(
            "--suppress, --strength, --instruction and --out are for a calibrated edit. Give "
            "--words or --about, and neither --shifts nor --site."
        )
    if out is not None and (not out.parent.is_dir() or (out.exists() and not overwrite)):
        raise GeometryError(
            f"Can't save to {out}: it exists, or its directory does not. Choose another path, or "
            "replace the file with --overwrite."
        )
    site = site or ("layers" if has_words or layers is not None else "head")
    if (layers is not None and site == "head") or (unguarded and site == "layers"):
        raise GeometryError("--layers is for --site layers, and --unguarded for --site head.")
    is_file = concept is not None and Path(concept).exists()
    pair_format = options.collect_pair_format(
        is_file, columns=columns, header=header, encoding=None if words else encoding
    )
    text_format: dict = {"column": column, "header": text_header, "encoding": text_encoding}
    target: Target
    match words, about, concept, contrast, lo, hi:
        case None, str(), None, None, None, None:
            target = WordTarget(name or about, [])
        case str(), None, None, None, None, None:
            default_name, entries = options.read_word_list(words, encoding)
            target = WordTarget(name or default_name, entries)
        case None, None, str(), None, None, None:
            source = options.read_pairs(concept, name, exact=exact, **pair_format)
            target = PairTarget(source, screen)
        case None, None, None, Path(), _, _:
            sides = read_contrast(contrast, label=label, lo=lo, hi=hi, **text_format)
            target = ContrastTarget(name or contrast.stem, sides, template_variables, pool)
        case None, None, None, None, str(), str():
            texts = tuple(list(read_contexts(path, **text_format)) for path in (lo, hi))
            default_name = f"{Path(lo).stem}->{Path(hi).stem}"
            target = ContrastTarget(name or default_name, texts, template_variables, pool)
        case _:
            raise GeometryError(
                "Give either --concept, --words, --about, --contrast, or --lo and --hi."
            )
    head_shifts = _STEER_SHIFTS if unguarded else _GUIDE_SHIFTS
    default_shifts = head_shifts if site == "head" else target.layer_shifts
    shift_values = options.parse_shifts(default_shifts if shifts is None else shifts)
    if not prompt.strip():
        raise GeometryError("--prompt is empty. Give a text to continue.")
    has_template = isinstance(target, ContrastTarget) and target.has_conversations
    if not chat and (system_prompt is not None or (template_variables and not has_template)):
        raise GeometryError("--system-prompt and --template-args need --chat.")

    model, tokenizer = options.load_pretrained(model_name, revision, device, device_map, dtype)
    geometry = RepresentationGeometry.from_hf(model, tokenizer, ridge=ridge)
    chat_options = ChatOptions(system_prompt, template_variables) if chat else ChatOptions()
    previewer = Previewer(
        model,
        tokenizer,
        prompt,
        new_tokens=new_tokens or _NEW_TOKENS[site],
        chat=chat,
        chat_options=chat_options,
    )
    if about is not None:
        target = WordTarget(target.name, suggest_words(model, about, tokenizer))
    if is_calibrated and isinstance(target, WordTarget):
        compare_with_prompt(
            model,
            tokenizer,
            target.build_direction(model, tokenizer, geometry),
            previewer,
            chat_options,
            about=about,
            instruction=instruction,
            suppress=suppress,
            strength=1.0 if strength is None else strength,
            layers=layer_indices,
            output_path=out,
            as_json=as_json,
        )
        return
    create_hook: Callable
    if site == "layers":
        vectors = target.fit_layers(model, tokenizer, geometry, layer_indices)
        create_hook = partial(create_layer_edit, vectors)
        edit, edited_layers = Steer.__name__, list(vectors.layers)
    else:
        direction = target.build_direction(model, tokenizer, geometry)
        hook_type = Steer if unguarded else Guide
        create_hook = partial(hook_type, direction.intervention(shift=1.0))
        edit, edited_layers = hook_type.__name__, []
    rows = previewer.preview_shifts(create_hook, shift_values)
    if as_json:
        output.print_json(
            concept=target.name,
            **target.json_fields,
            prompt=prompt,
            edit=edit,
            site=site,
            layers=edited_layers,
            shifts=rows,
        )
        return
    if edited_layers:
        edit += f" at layers {format_layers(edited_layers)}"
    lines = [
        (
            f"{row['shift']:+g}" if row["shift"] else "unedited",
            "  ".join(f"{top['token']!r} {top['probability']:.0%}" for top in row["top"]),
            row["text"],
        )
        for row in rows
    ]
    caption = f"Steered with {edit} along the concept {target.name!r}, {target.provenance}"
    output.print_table(("shift", "next token", "text"), lines, caption)
