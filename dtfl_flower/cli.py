"""The `dtfl` command. Each command imports what it needs, so that help and errors are quick."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from dtfl_flower.config.opt_outs import opted_out_environment
from dtfl_flower.console import messages_to, plain_console
from twins.base.errors import InputError

app = typer.Typer(
    help="Twin-guided federated learning on slow, unreliable devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
predictor_app = typer.Typer(help="Train or score the completion predictor.", no_args_is_help=True)
fleet_app = typer.Typer(help="Write or inspect a fleet file.", no_args_is_help=True)
app.add_typer(predictor_app, name="predictor")
app.add_typer(fleet_app, name="fleet")

ConfigFile = Annotated[Path | None, typer.Argument(help="A TOML file of config keys.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set one config key.")
]


def _overrides(assignments: list[str] | None) -> dict[str, object]:
    from dtfl_flower.config.schema import parse_assignments

    return parse_assignments(assignments or [])


@app.command()
def run(
    config: ConfigFile = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder; new or empty.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Train on the batched engine and write a run's folder."""
    from dtfl_flower import api

    api.run(config, _overrides(assignments), out=out, resume=resume)


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(help="A TOML file of grids, ranges and seeds.")],
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="Default: runs/ and the file's name.")] = None,
    workers: Annotated[int | None, typer.Option(help="Cells at once. Default: one a core.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="A Ray cluster's HOST:PORT.")] = None,
) -> None:
    """Tune configs, run them over seeds and compare them. Start it again to resume."""
    from dtfl_flower.sweep.driver import run_sweep

    overrides = _overrides(assignments)
    table = run_sweep(file, overrides, out=out, workers=workers, ray_address=ray_address)
    from dtfl_flower.sweep.closing import has_failed

    if has_failed(table):
        raise typer.Exit(1)


@app.command()
def replay(
    run_folder: Annotated[Path, typer.Argument(help="A run on real nodes.")],
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The replay's folder; new or empty.")] = None,
) -> None:
    """Fit a fleet to a real run's records, and simulate the same run or a changed one."""
    overrides = _overrides(assignments)
    from dtfl_flower.replaying import driver

    driver.replay(run_folder, overrides, out=out)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders that hold runs.")],
    out: Annotated[Path | None, typer.Option(help="Default: report/ in the first folder.")] = None,
) -> None:
    """Compare runs on one offline page, with each figure and the main table as files."""
    from dtfl_flower.report.page import write_report

    plain_console().print(f"Report: {write_report(folders, out or folders[0] / 'report')}")


@app.command()
def predict(
    run_folder: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    examples: Annotated[
        Path, typer.Argument(help="A CSV, Parquet, .npy or .npz file, or a folder of images.")
    ],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
) -> None:
    """Apply a run's model to new examples. The training data is not needed."""
    _require_new(out)
    if not out.name.lower().endswith((".csv", ".csv.gz")):
        raise InputError(f"--out {out} must end in .csv or .csv.gz")
    for path in (run_folder, examples):
        if not path.exists():
            raise InputError(f"{path} does not exist")
    from dtfl_flower.records.folder import Run
    from dtfl_flower.records.prediction import write_predictions

    write_predictions(table := Run(run_folder).predict(examples), out)
    plain_console().print(f"Wrote {len(table):,} predictions to {out.resolve()}")


@app.command()
def game(
    run_folder: Annotated[Path | None, typer.Argument(help="A run to estimate from.")] = None,
    s1: Annotated[float | None, typer.Option(help="Payment for an honest update.")] = None,
    s2: Annotated[float | None, typer.Option(help="Payment for a dishonest update.")] = None,
    c1: Annotated[float | None, typer.Option(help="True cost of an honest update.")] = None,
    c2: Annotated[float | None, typer.Option(help="True cost of a dishonest update.")] = None,
    e1: Annotated[float | None, typer.Option(help="Benefit of an honest update.")] = None,
    e2: Annotated[float | None, typer.Option(help="Benefit of a dishonest update.")] = None,
    value: Annotated[
        float | None,
        typer.Option(help="What a unit of quality is worth. Default: two budgets a round."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The phase portrait: .png, .pdf, .svg.")] = None,
) -> None:
    """Say whether honesty is stable, given six payoffs or a run's payments."""
    if out:
        _require_new(out)
    from dtfl_flower.game_tools import analyse

    payoffs = {"s1": s1, "s2": s2, "c1": c1, "c2": c2, "e1": e1, "e2": e2}
    analyse(run_folder, payoffs, value, out, plain_console())


@app.command()
def explain(
    run_folder: Annotated[Path, typer.Argument(help="A run's folder.")],
    device: Annotated[str, typer.Option(help="The device's name, as in clients.csv.")],
    server_round: Annotated[int, typer.Option("--round", help="The round, from 1.")],
) -> None:
    """Say why a device was or was not invited to a round."""
    from dtfl_flower.explaining import facts

    plain_console().print(str(facts.explain(run_folder, device, server_round)))


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def node(context: typer.Context) -> None:
    """Start a SuperNode that stays warm. It takes flower-supernode's options."""
    from dtfl_flower.commands.node import serve

    serve(context.args)


@predictor_app.command("train")
def train_predictor(
    out: Annotated[Path, typer.Option(help="The file to write.")],
    config: ConfigFile = None,
    assignments: Assignments = None,
) -> None:
    """Pre-train a predictor on the twins' rollouts. Use it with --set predictor.file=OUT."""
    from dtfl_flower.api import load_config

    settings = load_config(config, _overrides(assignments))
    _require_new(out)
    from dtfl_flower.commands.predictor import train

    train(settings, out, plain_console())


@predictor_app.command("evaluate")
def evaluate_predictor(config: ConfigFile = None, assignments: Assignments = None) -> None:
    """Score a predictor on the config's fleet, with random plans.

    Without --set predictor.file=FILE, this scores the pre-trained one that runs start from.
    """
    from dtfl_flower.api import load_config

    settings = load_config(config, _overrides(assignments))
    from dtfl_flower.commands.predictor import evaluate

    evaluate(settings, plain_console())


@fleet_app.command("generate")
def generate_fleet(
    out: Annotated[Path, typer.Option(help="The file to write: .csv or .csv.gz.")],
    config: ConfigFile = None,
    assignments: Assignments = None,
    duration_s: Annotated[float, typer.Option(min=5, help="The length of the trace.")] = 3600,
) -> None:
    """Write the synthetic fleet as a fleet file."""
    from dtfl_flower.api import load_config

    settings = load_config(config, _overrides(assignments))
    _require_new(out)
    from dtfl_flower.commands.fleet import generate

    generate(settings, duration_s, out, plain_console())


@fleet_app.command("export")
def export_fleet(
    run_folder: Annotated[Path, typer.Argument(help="A run on real nodes.")],
    out: Annotated[Path, typer.Option(help="The file to write: .csv or .csv.gz.")],
) -> None:
    """Fit a fleet file to a real run's records, as dtfl replay does."""
    _require_new(out)
    from dtfl_flower.commands.fleet import export

    export(run_folder, out, plain_console())


@fleet_app.command("check")
def check_fleet(
    file: Annotated[Path, typer.Argument(help="A fleet file, or a folder of logs.")],
    config: ConfigFile = None,
    assignments: Assignments = None,
    plot: Annotated[Path | None, typer.Option(help="Default: NAME-check.png, here.")] = None,
) -> None:
    """Print and plot what is understood of a fleet file."""
    from dtfl_flower.api import load_config

    settings = load_config(config, _overrides(assignments))
    from dtfl_flower.commands.fleet import check

    check(settings, file, plain_console(), plot)


def _require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists")


def main() -> None:
    os.environ.update(opted_out_environment())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    errors = plain_console(stderr=True)
    try:
        with messages_to(errors):
            app()
    except (InputError, OSError) as error:
        errors.print(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
