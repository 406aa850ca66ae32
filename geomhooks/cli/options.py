"""The options that several commands share, and the functions that parse and load them."""

__lazy_modules__ = ["geomhooks", "geomhooks.core.screening", "geomhooks.models.loading"]

import json
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from geomhooks import ConceptDirection, RepresentationGeometry, builtin_concepts, read_concepts
from geomhooks.cli.output import print_message
from geomhooks.core.errors import GeometryError, format_list, require_finite_number
from geomhooks.core.pairs import Pairs
from geomhooks.core.screening import raise_for_rejected
from geomhooks.data.words import parse_words
from geomhooks.models.loading import load_model, silence_transformers

CONCEPT_HELP = "A built-in concept's name, or a file of pairs."


def _validate_model_name(name: str) -> str:
    if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not Path(name).is_dir():
        raise GeometryError(f"Can't load model {name!r}: there is no such directory.")
    if sys.stderr.isatty():
        print_message(f"Starting with {name} ...")  # The imports alone take seconds.
    return name


_FileOption = partial(typer.Option, rich_help_panel="Reading files")
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        callback=_validate_model_name,
        help="A name on the Hugging Face Hub, or a directory.",
    ),
]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, mps, or auto: cuda if present.")]
DeviceMap = Annotated[
    Literal["auto"] | None, typer.Option(help="Spread the model over all the GPUs.")
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"],
    typer.Option(help="The model's dtype. The geometry is float64."),
]
Ridge = Annotated[float | None, typer.Option(help="Added to the covariance's diagonal.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the folds, controls and intervals.")]
Name = Annotated[str | None, typer.Option(help="Which concept, if the file has several.")]
Words = Annotated[
    str | None,
    typer.Option(help="Words or phrases to steer towards, with commas between, or a file of them."),
]
Layers = Annotated[
    str | None,
    typer.Option(
        help="The zero-based blocks that layer vectors edit, such as 12, 14-25 or 8,10.",
        show_default="from 45% to 85% of the depth, or for a contrast the middle block",
    ),
]
Exact = Annotated[bool, typer.Option("--exact", help="Read words as spelled, with no space added.")]
Screen = Annotated[bool, typer.Option("--screen", help="Drop and list unusable pairs.")]
Column = Annotated[str | None, _FileOption(help="The column that holds the texts.")]
Columns = Annotated[
    str | None,
    _FileOption(help="The pair file's lo,hi or concept,lo,hi columns, by name or number from 1."),
]
Header = Annotated[bool | None, _FileOption(help="Whether the pair file has a header.")]
Encoding = Annotated[
    str | None, _FileOption(help="The encoding of a file of pairs or words. By default, UTF-8.")
]
TextHeader = Annotated[bool | None, _FileOption(help="Whether the file of texts has a header.")]
TextEncoding = Annotated[str, _FileOption(help="The encoding of the file of texts.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what geomhooks wrote.")]
Chat = Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")]
SystemPrompt = Annotated[str | None, typer.Option(help="The chat template's system message.")]
TemplateArgs = Annotated[
    str | None,
    typer.Option(help="""Chat template variables as JSON, such as '{"enable_thinking": true}'."""),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]


class NamedPairs(NamedTuple):
    """The pairs that `--concept` selects."""

    name: str
    pairs: Pairs
    is_built_in: bool

    def build_concept(self, geometry: RepresentationGeometry, screen: bool) -> ConceptDirection:
        """Drops unusable pairs if they are built in or `screen` is set, and otherwise raises."""
        usable, dropped = geometry.screen(self.pairs)
        subject = f"concept {self.name!r}"
        if not usable:
            raise_for_rejected(dropped, subject, "No other is left.")
        if dropped and not self.is_built_in:
            if not screen:
                raise_for_rejected(dropped, subject, "To use only the others, add --screen.")
            print_message("Dropped " + format_list(dropped, "\nDropped ", str))
        return geometry.concept(usable, self.name)


def read_pairs(concept: str, name: str | None, **reader_options: Any) -> NamedPairs:
    """Resolves `--concept` and `--name`. A file takes precedence over a built-in concept."""
    concepts = builtin_concepts()
    if concept in concepts and not Path(concept).is_file():
        return NamedPairs(concept, concepts[concept], is_built_in=True)
    if not Path(concept).exists():
        raise GeometryError(
            f"--concept {concept!r} is neither a file nor a built-in concept. Name a file with "
            f"rows such as king,queen, or one of: {', '.join(concepts)}."
        )
    concepts = read_concepts(concept, **reader_options)
    name = next(iter(concepts)) if name is None and len(concepts) == 1 else name
    if name not in concepts:
        raise GeometryError(f"{concept} holds [{format_list(concepts)}]. Choose one with --name.")
    return NamedPairs(name, concepts[name], is_built_in=False)


def collect_pair_format(
    is_file: bool, *, reads_texts: bool = True, **values: Any
) -> dict[str, Any]:
    """Returns the `read_concepts` arguments that were set, which require a file of pairs."""
    values = {name: value for name, value in values.items() if value is not None}
    if values and not is_file:
        message = f"--{next(iter(values))} is for a file of pairs, and none is given."
        if reads_texts:
            message += " For a file of texts, use --column, --text-header or --text-encoding."
        raise GeometryError(message)
    return values


def parse_template_args(text: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(arguments := json.loads("{}" if text is None else text), dict):
            return arguments
    raise GeometryError(
        f"""--template-args takes a JSON object such as '{{"enable_thinking": true}}', """
        f"not {text!r:.80}."
    )


def parse_shifts(text: str) -> list[float]:
    try:
        return [require_finite_number(float(part), "A shift") for part in text.split(",")]
    except ValueError as error:
        raise GeometryError(f"--shifts takes numbers such as 1,2,4, not {text!r}.") from error


def parse_layers(text: str | None) -> list[int] | str | None:
    """Expands the ranges in `--layers`.

    >>> parse_layers("2, 5-7")
    [2, 5, 6, 7]
    """
    if text is None or text == "all":
        return text
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or not (indices := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise GeometryError(f"--layers takes 12, 14-25, 8,10 or all, not {text!r:.80}.")
        layers += indices
    return layers


def read_word_list(value: str, encoding: str | None) -> tuple[str, list[str]]:
    """Resolves `--words` to a name, which is the file's or the first word, and the words."""
    words = parse_words(value, encoding=encoding or "utf-8")
    return Path(value).stem if Path(value).is_file() else words[0].strip(), words


def load_pretrained(
    name: str,
    revision: str | None,
    device: str,
    device_map: str | None,
    dtype: str,
    classifier: bool = False,
) -> tuple[Any, Any]:
    """Returns a model and its tokenizer, with progress bars only on a terminal."""
    silence_transformers(progress_bars=sys.stderr.isatty())
    return load_model(name, revision, device, dtype, device_map=device_map, classifier=classifier)
