"""The ClientApp. On a stock node, it imports torch only to train or to evaluate."""

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from dtfl_flower.node.fetching import fetching_mod
from dtfl_flower.node.holding import holding_mod
from dtfl_flower.node.identity import describe_node, partition_of
from dtfl_flower.node.loading import loading
from strategies.protocol.contract import REHEARSAL, REPORT
from strategies.protocol.packing import packing_mod
from strategies.protocol.wire import stand_ins

app = ClientApp(mods=[packing_mod, holding_mod, fetching_mod])


@app.query()
def query(message: Message, context: Context) -> Message:
    said = describe_node(context) | loading(lambda: _prepare(context))
    content = RecordDict({REPORT: ConfigRecord(said)})
    if REHEARSAL in message.content:
        content[REHEARSAL] = stand_ins(len(message.content[REHEARSAL]))
    return Message(content, reply_to=message)


def _prepare(context: Context) -> None:
    from dtfl_flower.node.work import prepare

    prepare(context)


@app.query("partition")
def roll_call(message: Message, context: Context) -> Message:
    own, total = partition_of(context)
    answer = ConfigRecord({"partition-id": own, "num-partitions": total})
    return Message(RecordDict({"partition": answer}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    from dtfl_flower.node.work import answer_training

    return answer_training(message, context)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    from dtfl_flower.node.work import answer_evaluation

    return answer_evaluation(message, context)
