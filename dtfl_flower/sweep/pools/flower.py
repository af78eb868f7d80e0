"""Runs a cell through `flwr run`, from an app folder that needs no checkout."""

from pathlib import Path

import tomli_w
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from dtfl_flower.config.schema import FLOWER_DEFAULTS, Config, make_config
from dtfl_flower.experiment import Experiment
from dtfl_flower.launch.superlink import PrivateFlower
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.refereed import run_cell
from dtfl_flower.sweep.stopping import Rule

APP_MODULE = """\
from dtfl_flower.sweep.pools.flower import server_app_into

server_app = server_app_into({folder!a}, {rule!a})
"""


def server_app_into(folder: str, rule: str | None) -> ServerApp:
    """Unlike the project's ServerApp, this writes into `folder`, and writes no report."""
    app = ServerApp()

    @app.main()
    def serve(grid: Grid, context: Context) -> None:
        config = make_config(context.run_config)
        run_cell(config, Path(folder), Rule.from_json(rule) if rule else None, grid)

    return app


def run_through_flower(config: Config, attempt: Attempt, cores: int, rule: Rule | None) -> None:
    app = _write_app(attempt, rule)
    with PrivateFlower(attempt.flower_home) as flower:
        log = flower.stream(app, config.model_dump(), Experiment(config).num_clients, cores=cores)
        attempt.note(log)
        flower.require_success(log)


def _write_app(attempt: Attempt, rule: Rule | None) -> Path:
    folder = attempt.folder / "app"
    module = APP_MODULE.format(folder=str(attempt.run_folder), rule=rule and rule.to_json())
    app = {
        "publisher": "dtfl",
        "components": {
            "serverapp": "cell_app:server_app",
            "clientapp": "dtfl_flower.client_app:app",
        },
        "config": make_config(FLOWER_DEFAULTS).model_dump(),
    }
    project = {"name": "dtfl-cell", "version": "1.0.0", "description": "One cell of a sweep"}
    folder.mkdir()
    (folder / "cell_app.py").write_text(module, encoding="utf-8")
    (folder / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}), encoding="utf-8"
    )
    return folder
