"""The ServerApp."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from dtfl_flower.config.schema import config_from_flower
from dtfl_flower.console import messages_to, plain_console
from twins.base.errors import InputError

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    from dtfl_flower.running.runner import run_config

    console = plain_console()
    try:
        with messages_to(console):
            run_config(config_from_flower(context.run_config), flower_grid=grid, console=console)
    except InputError as error:
        console.print(f"Error: {error}")
        # Only an exception makes Flower mark the run as failed.
        raise InputError(str(error)).with_traceback(None) from None
