"""The `geomhooks` command. Its modules import heavy libraries lazily, so `--help` is fast."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated, cast

import typer
from typer.core import TyperGroup

from geomhooks.cli.expand import expand_concept
from geomhooks.cli.objectives import inspect_objectives
from geomhooks.cli.output import print_message, translate_message
from geomhooks.cli.report import report_results
from geomhooks.cli.run import run_demo, run_experiment
from geomhooks.cli.steer import steer_prompt
from geomhooks.core.errors import GeometryError

_SIGINT_EXIT_CODE = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("run")(run_experiment)
app.command("steer")(steer_prompt)
app.command("expand")(expand_concept)
app.command("objectives")(inspect_objectives)
app.command("report")(report_results)
app.command("demo")(run_demo)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"geomhooks {version('geomhooks')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Read and steer language models in the geometry of their unembedding, with controls."""


def _print_diagnostic(level: str, message: object) -> None:
    """Prints an error or a warning, in terms of the running command's flags."""
    commands = cast(TyperGroup, typer.main.get_command(app)).commands
    parameters = next((commands[word].params for word in sys.argv[1:] if word in commands), [])
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    print_message(f"{level}: {translate_message(str(message), flags)}")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _print_diagnostic("Warning", message)
    try:
        app(prog_name="geomhooks")
    except (GeometryError, OSError) as error:
        _print_diagnostic("Error", error)
        sys.exit(1)
    except SystemExit as error:
        if error.code == _SIGINT_EXIT_CODE:
            print_message("Interrupted.")
        raise
