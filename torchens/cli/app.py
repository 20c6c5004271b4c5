"""The commands' arguments, and how their failures reach the user.

Each command imports its module when it runs, so that --help need not wait for PyTorch.
"""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from torchens import __version__
from torchens.cli.launch import own_rank, silent_unless_first
from torchens.cli.models import MODELS, check_model_name, make_model, parse_settings
from torchens.cli.options import Dialect, Roles, Task
from torchens.cli.output import note, say
from torchens.cli.paths import check_log_dir, check_standard_output, check_writable


class PlainFailures(TyperGroup):
    """Gives warnings, bad input and interruptions one line each, without a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
                return super().invoke(ctx)
        except KeyboardInterrupt:
            note("Interrupted.")
            raise typer.Exit(130) from None
        except BrokenPipeError:
            # Python flushes once more as it exits, and would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            message = "the output was closed before all of it was written."
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        except MemoryError as error:
            cause = str(error).removesuffix(".") or "there is not enough memory"
            message = f"{cause}. Try fewer rows or a smaller model."
        except (ValueError, TypeError, ModuleNotFoundError) as error:
            message = str(error)
        except RuntimeError as error:
            if type(error).__name__ != "RankError":
                raise
            if own_rank():  # Rank 0, or the one that failed, will say so.
                raise typer.Exit(1) from None
            message = str(error)
        note(f"Error on rank {own_rank()}: {message}" if own_rank() else f"Error: {message}")
        raise typer.Exit(1)


app = typer.Typer(
    cls=PlainFailures,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TablePath = Annotated[
    Path,
    Argument(metavar="TABLE", help="A CSV, TSV, Excel or Parquet file, or a Parquet folder."),
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A saved model.")]
LogDir = Annotated[Path, Option(metavar="DIR", help="Where the TensorBoard run goes.")]
Encoding = Annotated[str, Option(metavar="NAME", help="A text file's encoding, such as cp1252.")]
DecimalMark = Annotated[
    Literal[".", ","] | None,
    Option(metavar="MARK", help="A point or a comma, if the file leaves it in doubt."),
]
DateFormat = Annotated[
    str | None,
    Option(metavar="FORMAT", help="Such as %d/%m/%Y, or serial for a spreadsheet's day numbers."),
]
SheetName = Annotated[str | None, Option(metavar="NAME", help="Which of a workbook's sheets.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"torchens {__version__}")
        raise typer.Exit


@app.callback()
def _torchens(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train ensembles on tables, and predict with them."""


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="FILE", help="Where the model goes.")] = Path(
        "demo.safetensors"
    ),
    log_dir: LogDir = Path("runs"),
) -> None:
    """Fit an ensemble to data that comes with scikit-learn, and show its leaderboard."""
    check_writable(out)
    check_log_dir(log_dir, out)
    from torchens.cli.demo import run_demo

    run_demo(out, log_dir)


@app.command()
def fit(
    table: TablePath,
    target: Annotated[str, Option(metavar="COLUMN", help="The column to predict.")],
    model: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(MODELS)}.")] = "auto",
    task: Annotated[
        Task | None, Option(metavar="KIND", help="classification or regression, if guessed wrong.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="An argument of the estimator. Repeatable."),
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Leave this column out. Repeatable.")
    ] = None,
    category: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Take it as categories. Repeatable.")
    ] = None,
    number: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Take it as numbers. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="The random seed.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, TABLE-NAME.safetensors.")
    ] = None,
    log_dir: LogDir = Path("runs"),
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    sheet: SheetName = None,
) -> None:
    """Train a model on a table, score it and save it."""
    check_model_name(model)
    parsed_settings = parse_settings(settings or ())
    out = out or Path(f"{table.stem or table.resolve().stem}-{model}.safetensors")
    from torchens import ranks
    from torchens.cli.examples import training_examples
    from torchens.cli.fit import run_fit
    from torchens.cli.sharing import joining

    dialect = Dialect(encoding, decimal, date_format, sheet)
    kind = make_model(
        model, task or "classification", {}, device=parsed_settings.get("device", "auto")
    )
    with silent_unless_first(), joining(kind):
        with ranks.together():
            if own_rank() == 0:
                check_writable(out, table)
                check_log_dir(log_dir, out)
                check_standard_output(table)
        roles = Roles(target, task, drop or (), category or (), number or ())
        examples = training_examples(table, dialect, roles)
        run_fit(examples, dialect, model, parsed_settings, seed, out, log_dir)


@app.command()
def predict(
    model: ModelPath,
    table: TablePath,
    proba: Annotated[bool, Option("--proba", help="Give each class's probability.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="By default, standard output.")] = None,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    sheet: SheetName = None,
) -> None:
    """Write a prediction for each row of a table, as CSV."""
    if out:
        check_writable(out, model, table)
    check_standard_output(model, table)
    from torchens.cli.predict import run_predict

    run_predict(model, table, Dialect(encoding, decimal, date_format, sheet), out, proba=proba)


@app.command()
def evaluate(
    model: ModelPath,
    table: TablePath,
    target: Annotated[
        str | None, Option(metavar="COLUMN", help="By default, the model's own target.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    encoding: Encoding = "utf-8",
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    sheet: SheetName = None,
) -> None:
    """Score a model on a table that has the answers."""
    check_standard_output(model, table)
    from torchens.cli.evaluate import run_evaluate

    run_evaluate(
        model, table, Dialect(encoding, decimal, date_format, sheet), target, as_json=as_json
    )


@app.command()
def export(
    model: ModelPath,
    out: Annotated[Path | None, Option(metavar="FILE", help="By default, MODEL.onnx.")] = None,
) -> None:
    """Write a saved model as an ONNX file, which runs without torchens."""
    out = out or model.parent / f"{model.stem}.onnx"
    check_writable(out, model)
    check_standard_output(model)
    from torchens.cli.export import run_export

    run_export(model, out)


@app.command()
def inspect(model: ModelPath) -> None:
    """Describe a saved model."""
    check_standard_output(model)
    from torchens.cli.describe import run_inspect

    run_inspect(model)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(arguments, prog_name="torchens")
