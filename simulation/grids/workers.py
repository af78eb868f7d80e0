"""Who does a simulated fleet's work, once the clock has priced it."""

from collections.abc import Callable, Sequence

from flwr.app import DEFAULT_TTL
from flwr.serverapp import Grid

from strategies.aggregation.intake import Intake
from strategies.channels.messages import messages_of, read_reply
from strategies.channels.orders import Orders, Reply

Workers = Callable[[Orders, Intake | None], list[Reply]]
"""Returns a reply to each order, in their order, and gives the updates to the intake."""


def flower_nodes(grid: Grid, node_ids: Sequence[int]) -> Workers:
    """`node_ids` gives each device's node. However long they take, it is not on the clock."""

    def work(orders: Orders, intake: Intake | None) -> list[Reply]:
        nodes = [node_ids[device] for device in orders.devices.tolist()]
        for message in (messages := messages_of(orders, nodes)):
            message.metadata.ttl = DEFAULT_TTL
        answers = {m.metadata.reply_to_message_id: m for m in grid.send_and_receive(messages)}
        found = (answers.get(message.metadata.message_id) for message in messages)
        return [
            read_reply(answer, orders, row, intake)
            if answer
            else Reply(int(orders.devices[row]), error="the client did not answer")
            for row, answer in enumerate(found)
        ]

    return work
