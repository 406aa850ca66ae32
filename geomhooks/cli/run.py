"""The `run` and `demo` commands, which run an experiment and write its results directory."""

__lazy_modules__ = ["geomhooks", "geomhooks.models.synthetic"]

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from geomhooks import Experiment, RepresentationGeometry, data
from geomhooks.cli import options, output
from geomhooks.cli.output_directory import claim_command_directory
from geomhooks.cli.report import present_results
from geomhooks.core.errors import GeometryError, validate_ridge
from geomhooks.core.files import compute_checksum
from geomhooks.core.progress import show_progress
from geomhooks.data.contexts import LimitedContexts, is_blank
from geomhooks.experiment.distributed import is_main_process
from geomhooks.experiment.fold import ConceptKind
from geomhooks.experiment.methods import PROMPT, PROMPT_PREFIX, REGISTRY
from geomhooks.models.synthetic import NOTICE, planted
from geomhooks.results.output_directory import has_checkpoints
from geomhooks.results.schema import Role

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
# Generating for all built-in concepts and contexts would take hours on a CPU.
_DEFAULT_TEXT_CONCEPTS, _DEFAULT_PROMPT_COUNT = ["gender", "past", "sentiment"], 128
_SCORER_NAME = "score"
# A stopped run resumes if only these differ, for example after it ran out of memory.
_RESUME_IGNORED_PARAMETERS = {"batch_size", "device_map", "out", "overwrite", "as_json"}
PAIR_METHODS = {name: m for name, m in REGISTRY.items() if ConceptKind.PAIRS in m.concept_kinds}
_METHODS = {
    role: [name for name in PAIR_METHODS if PAIR_METHODS[name].role is role] for role in Role
}
_COMPARISON_METHODS = [
    name
    for name in _METHODS[Role.REFERENCE] + _METHODS[Role.CONTROL]
    if PAIR_METHODS[name].is_default
]
_LAYER_METHODS = {name for name, method in PAIR_METHODS.items() if method.edits_layers}

_TextOption = partial(typer.Option, rich_help_panel="Generated text")
Out = Annotated[
    Path | None, typer.Option(help="The results directory. By default, a new one here.")
]
Shifts = Annotated[
    str | None,
    typer.Option(
        help="Changes of the logit gap in nats, with commas between. By default 1,2,4,8, and on "
        "generated text 4,8,12,16."
    ),
]
DropReplies = Annotated[
    bool, typer.Option("--drop-replies", help="Leave out the reply that ends a conversation.")
]
Methods = Annotated[
    str | None,
    typer.Option(
        help=f"The methods to judge, with commas between: {', '.join(_METHODS[Role.CANDIDATE])}. "
        "The baselines, reference and controls run too: "
        f"{', '.join(_METHODS[Role.BASELINE] + _COMPARISON_METHODS)}. "
        "If you name any of these, only what you name runs. Layer methods add random_layers. "
        f"By default {_METHODS[Role.CANDIDATE][0]}, and on generated text guide too; for --words, "
        "guide, jacobian and prompt. On generated text, prompt is an instruction in place of an "
        "edit, and a name such as prompt+guide is both."
    ),
]
Generate = Annotated[
    bool, _TextOption("--generate", help="Judge the methods on generated text too.")
]
NewTokens = Annotated[
    int | None, _TextOption(min=1, help="The most tokens in a text. By default, 32.")
]
Temperature = Annotated[float | None, _TextOption(min=0, help="0 is greedy. By default, 1.")]
TopP = Annotated[float | None, _TextOption(max=1, help="For nucleus sampling. By default, 0.9.")]
Prompts = Annotated[
    int | None,
    _TextOption(
        min=1,
        help="How many contexts to continue, picked at random. By default, all of your own or "
        f"{_DEFAULT_PROMPT_COUNT} built-in ones.",
    ),
]
Only = Annotated[
    str | None,
    _TextOption(
        help="The concepts to generate for, with commas between. By default, all of your own or "
        f"the built-in {','.join(_DEFAULT_TEXT_CONCEPTS)}."
    ),
]
Instruction = Annotated[
    str | None,
    _TextOption(
        help="What the method prompt adds to each context, for a run of one concept. By default, "
        "it names the --words."
    ),
]
Relevance = Annotated[
    str | None,
    _TextOption(help="A sentence encoder, which measures how far a text keeps to its context."),
]
Judge = Annotated[
    str | None,
    _TextOption(help="The model that gives perplexities. By default, the unedited one."),
]
Scorer = Annotated[
    str | None,
    _TextOption(help="A classifier, as MODEL or MODEL:LABEL. Its score becomes the effect."),
]
ScorePrompt = Annotated[
    bool,
    _TextOption("--score-prompt", help="Let the scorer read the prompt with its continuation."),
]


def run_experiment(
    typer_context: typer.Context,
    model_name: options.Model = _DEFAULT_MODEL,
    concepts: Annotated[Path | None, typer.Option(help="A file or directory of pairs.")] = None,
    words: options.Words = None,
    contexts: Annotated[Path | None, typer.Option(help="A file of contexts.")] = None,
    dataset: Annotated[str | None, typer.Option(help="A Hub data set of contexts.")] = None,
    config: Annotated[str | None, typer.Option(help="The data set's configuration.")] = None,
    split: Annotated[str, typer.Option(help="The data set's split.")] = "train",
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    column: options.Column = None,
    text_header: options.TextHeader = None,
    text_encoding: options.TextEncoding = "utf-8",
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first contexts.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Keep each context's end.")] = None,
    exact: options.Exact = False,
    screen: options.Screen = False,
    shifts: Shifts = None,
    methods: Methods = None,
    layers: options.Layers = None,
    chat: options.Chat = False,
    system_prompt: options.SystemPrompt = None,
    template_args: options.TemplateArgs = None,
    drop_replies: DropReplies = False,
    generate: Generate = False,
    new_tokens: NewTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    prompts: Prompts = None,
    only: Only = None,
    instruction: Instruction = None,
    judge: Judge = None,
    relevance: Relevance = None,
    scorer: Scorer = None,
    score_prompt: ScorePrompt = False,
    bos: Annotated[bool | None, typer.Option(help="Start contexts with BOS, or not.")] = None,
    ridge: options.Ridge = None,
    seed: options.Seed = 0,
    revision: options.Revision = None,
    device: options.Device = "auto",
    device_map: options.DeviceMap = None,
    dtype: options.Dtype = "float32",
    batch_size: Annotated[int, typer.Option(min=1, help="Contexts in a forward pass.")] = 32,
    out: Out = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run a controlled steering experiment, by default on the built-in concepts and contexts.

    A run that was stopped resumes when you repeat its command.
    """
    ridge, layer_indices = validate_ridge(ridge), options.parse_layers(layers)
    generate = generate or words is not None  # A word list is judged only on generated text.
    shift_values = None if shifts is None else options.parse_shifts(shifts)
    template_variables = options.parse_template_args(template_args)
    token_methods, text_methods = (None, None) if methods is None else _parse_methods(methods)
    generation_arguments = _collect_generation_arguments(
        generate,
        new_tokens=new_tokens,
        temperature=temperature,
        top_p=top_p,
        prompts=prompts,
        only=only,
        instruction=instruction,
        judge=judge,
        relevance=relevance,
        scorer=scorer,
        score_prompt=score_prompt,
    )
    edits = {name.removeprefix(PROMPT_PREFIX) for name in token_methods or ()}
    edits_layers = bool(_LAYER_METHODS & edits if edits else words)
    if layers is not None and not edits_layers:
        raise GeometryError("--layers is for layer methods. Add --methods jacobian.")
    if contexts and dataset:
        raise GeometryError("Give --contexts or --dataset, not both.")
    if config and not dataset:
        raise GeometryError("--config names a data set's configuration. Add --dataset.")
    pair_format = options.collect_pair_format(
        bool(concepts), columns=columns, header=header, encoding=None if words else encoding
    )
    if concepts and words is not None:
        raise GeometryError("Give --concepts or --words, not both.")
    by_name: Mapping[str, Any]
    if words is not None:
        by_name = dict([options.read_word_list(words, encoding)])
    elif concepts:
        by_name = data.read_concepts(concepts, exact=exact, **pair_format)
    else:
        by_name = data.builtin_concepts()
    if contexts:
        texts = data.read_contexts(
            contexts, column=column, header=text_header, encoding=text_encoding
        )
    elif dataset:
        texts = data.read_hub_contexts(dataset, config, split, column)
    else:
        texts = data.builtin_contexts()
    texts = LimitedContexts(texts, limit, drop_replies)
    # Counting also finds an invalid line before the model loads.
    total = None if dataset else sum(not is_blank(text) for text in texts)
    if generate:
        generation_arguments["methods"] = text_methods
        if concepts is None and words is None:
            generation_arguments.setdefault("only", _DEFAULT_TEXT_CONCEPTS)
        if generation_arguments.pop("instruction", None) is not None:
            name, *others = generation_arguments.get("only", by_name)
            if others:
                raise GeometryError("--instruction is for one concept. Choose it with --only.")
            generation_arguments["instructions"] = {name: instruction}
        if contexts is None and dataset is None:
            generation_arguments.setdefault("prompts", _DEFAULT_PROMPT_COUNT)
        total = min(filter(None, (total, generation_arguments.get("prompts"))), default=None)

    resume_key = _compute_resume_key(typer_context.params)
    inputs = filter(None, (concepts, contexts, Path(words) if words else None))
    with claim_command_directory(out, overwrite, "results", resume_key, inputs) as directory:
        experiment = Experiment(
            by_name,
            texts,
            shifts=shift_values,
            methods=token_methods,
            layers=layer_indices,
            prepend_bos=bos,
            seed=seed,
            max_tokens=max_tokens,
            screen=screen or concepts is None,
            chat=chat,
            system_prompt=system_prompt,
            template_args=template_variables,
        )
        if is_main_process() and has_checkpoints(directory):
            output.print_message(
                f"{directory} holds a stopped run. It resumes if the inputs are the same."
            )
        model, tokenizer = options.load_pretrained(model_name, revision, device, device_map, dtype)
        description = "Measuring, then writing texts" if generate else "Measuring contexts"
        execute: Callable = experiment.generate if generate else experiment.run
        with show_progress(description, total) as set_progress:
            results = execute(
                model,
                tokenizer,
                geometry=RepresentationGeometry.from_hf(model, tokenizer, ridge=ridge),
                batch_size=batch_size,
                out=directory,
                overwrite=overwrite,
                progress=set_progress,
                **generation_arguments,
            )
        if is_main_process():
            present_results(results, directory, as_json)


def run_demo(
    out: Out = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run the whole product on a tiny synthetic model with planted concepts, with no download."""
    with claim_command_directory(out, overwrite, "geomhooks-demo", "demo") as directory:
        model, concepts, contexts = planted(seed)
        results = Experiment(concepts, contexts, seed=seed).run(model)
        results.manifest["notice"] = NOTICE
        if is_main_process():
            results.save(directory, overwrite=overwrite)
            present_results(results, directory, as_json)


def _parse_methods(text: str) -> tuple[list[str], list[str]]:
    """Returns the methods for the next token and for generated text.

    A list of only candidates is completed with what their verdicts need. Generation is expensive,
    so it gets just one control.
    """
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name.removeprefix(PROMPT_PREFIX) not in PAIR_METHODS:
            raise GeometryError(
                f"--methods {text!r}: there is no method {name!r}. "
                f"Choose from {', '.join(PAIR_METHODS)}, with commas between."
            )
    if not {name.removeprefix(PROMPT_PREFIX) for name in names} <= {
        PROMPT,
        *_METHODS[Role.CANDIDATE],
    }:
        return names, names
    token_methods = _METHODS[Role.BASELINE] + names + _COMPARISON_METHODS
    return token_methods, names + _METHODS[Role.CONTROL][:1]


def _collect_generation_arguments(generate: bool, **values: Any) -> dict[str, Any]:
    """Converts the options that were set to arguments of `Experiment.generate`."""
    values = {
        name: value for name, value in values.items() if value is not None and value is not False
    }
    if values and not generate:
        flag = "--" + next(iter(values)).replace("_", "-")
        raise GeometryError(f"{flag} is for generated text. Add --generate.")
    if "only" in values:
        values["only"] = [name.strip() for name in values["only"].split(",")]
    if "scorer" in values:
        values |= {"scorers": {_SCORER_NAME: values.pop("scorer")}, "effect": _SCORER_NAME}
    return values


def _compute_resume_key(parameters: dict[str, Any]) -> str:
    names = sorted(parameters.keys() - _RESUME_IGNORED_PARAMETERS)
    return compute_checksum(ascii([(name, parameters[name]) for name in names]).encode())
