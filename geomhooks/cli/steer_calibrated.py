"""`steer` for words or a description: calibrates an edit, and compares it with a prompt."""

__lazy_modules__ = ["geomhooks", "geomhooks.data.chat_template", "geomhooks.experiment.preview"]

from pathlib import Path
from typing import Any

from geomhooks import WordDirection, calibrate_steering
from geomhooks.cli import output
from geomhooks.core.errors import format_list
from geomhooks.data.chat_template import ChatOptions
from geomhooks.data.words import create_instruction, join_words
from geomhooks.experiment.preview import Previewer


def compare_with_prompt(
    model: Any,
    tokenizer: Any,
    concept: WordDirection,
    previewer: Previewer,
    chat_options: ChatOptions,
    *,
    about: str | None,
    instruction: str | None,
    suppress: bool,
    strength: float,
    layers: Any,
    output_path: Path | None,
    as_json: bool,
) -> None:
    """Prints the unedited, the prompted and the steered text, and saves the edit if asked to."""
    chat = previewer.encoder.chat
    edit = calibrate_steering(
        model,
        concept,
        tokenizer,
        suppress=suppress,
        chat=chat,
        layers=layers,
        system_prompt=chat_options.system_prompt,
        template_args=dict(chat_options.template_args or {}),
    )
    edit.strength = strength
    if output_path is not None:
        edit.save(output_path)
    subject = about or join_words(concept.words)
    instruction = instruction or create_instruction(subject, chat, suppress)
    texts = {
        "unedited": previewer.generate_text(),
        "prompted": previewer.generate_text(instruction=instruction),
        "steered": previewer.generate_text(hook=edit),
    }
    if as_json:
        output.print_json(
            concept=concept.name,
            words=dict(zip(concept.words, concept.token_texts, strict=True)),
            prompt=previewer.prompt,
            instruction=instruction,
            edit=edit.summary,
            strength=strength,
            works=edit.works,
            trials=[trial._asdict() for trial in edit.table()],
            texts=texts,
        )
        return
    origin = "The model's words" if about else "Words"
    caption = [
        f"{origin}: {format_list(concept.words)}.",
        f"Prompted: with the instruction {instruction!r}",
        f"Steered: {edit.summary}, times --strength {strength:g}.",
        *([f"Saved to {output_path}, for CalibratedEdit.load."] if output_path else []),
        "One prompt is only an illustration. For a test with controls, use geomhooks run.",
    ]
    output.print_table(list(texts), [texts.values()], "\n".join(caption), is_prose=True)
