"""The ClientApp."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import dtfl_flower as dtfl
from own_app.task import Examples, Net, accuracy, digits, train_epoch

app = ClientApp(mods=[dtfl.TwinMod()])


def _received(message: Message) -> Net:
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def _own(context: Context, held_out: bool) -> Examples:
    node = context.node_config
    return digits(int(node["partition-id"]), int(node["num-partitions"]), held_out)


@app.train()
def train(message: Message, context: Context) -> Message:
    model, examples = _received(message), _own(context, held_out=False)
    loss = train_epoch(model, examples, message.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(examples[1])})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    examples = _own(context, held_out=True)
    score = accuracy(_received(message), examples)
    metrics = MetricRecord({"eval_acc": score, "num-examples": len(examples[1])})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
