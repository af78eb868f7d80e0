"""The ServerApp."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

import dtfl_flower as dtfl
from own_app.task import INPUT_SHAPE, Net, accuracy, digits

app = ServerApp()


def score(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": accuracy(model, digits(held_out=True))})


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model = Net()
    strategy = dtfl.TwinFedAvg(
        dtfl.describe_model(model, INPUT_SHAPE),
        rounds=dtfl.RoundSettings(deadline_s=float(context.run_config["deadline-s"])),
        twin=dtfl.TwinSettings(threshold=float(context.run_config["threshold"])),
        cache_dir=dtfl.cache_dir(),
    )
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        num_rounds=int(context.run_config["num-server-rounds"]),
        train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
        evaluate_fn=score,
    )
