"""Between Flower's messages and the clients, for both engines."""

from flwr.app import Message, MetricRecord, RecordDict

from dtfl_flower.learning.clients import Clients, Invitation
from strategies.contract import ARRAYS, CONFIG, METRICS, Instruction
from strategies.records import entries


def invitation_of(message: Message, device: int) -> Invitation:
    content = entries(message.content)
    instruction = Instruction.from_scalars(entries(content[CONFIG]) if CONFIG in content else {})
    return Invitation(device, content[ARRAYS], instruction)


def evaluation_content(clients: Clients, invitation: Invitation) -> RecordDict:
    scores, count = clients.evaluate(invitation)
    metrics = MetricRecord(
        {
            "num-examples": count,
            "loss": scores.loss,
            "accuracy": scores.accuracy,
            "class-examples": scores.class_examples,
            "class-correct": scores.class_correct,
            "class-losses": scores.class_losses,
        }
    )
    return RecordDict({METRICS: metrics})
