"""SuperNodes without processes: the real ClientApp, on a clock that moves only when it waits."""

from collections import Counter

from flwr.app import Context, Error, Message, RecordDict
from pulling import InstantPuller

from dtfl_flower.client_app import app
from dtfl_flower.config.schema import FLOWER_DEFAULTS, config_from_flower
from dtfl_flower.console import plain_console
from dtfl_flower.node.holding import DATA
from dtfl_flower.running.runner import run_config
from strategies.channels import live
from strategies.faces.grid import LocalGrid


class InProcessNodes(LocalGrid):
    """`script` maps a round to what happens before its first message is answered."""

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.time_s, self.configs, self.replies = folder, 0.0, {}, {}
        self.script, self.delays_s, self.tamper = {}, {}, lambda name, content: None
        self.censuses, self.said = Counter(), []
        monkeypatch.setattr(live, "Puller", InstantPuller)
        monkeypatch.setattr(live.LiveChannel, "now_s", lambda channel: self.time_s)
        monkeypatch.setattr("dtfl_flower.node.identity.read_sensors", dict)

    def add(self, name, **node_config):
        self.configs[name] = {"name": name, **node_config}

    def run(self, rounds, **keys):
        values = FLOWER_DEFAULTS | {"strategy": "fedavg", "out-dir": str(self.folder / "runs")}
        values |= {"num-server-rounds": rounds, "num-clients": len(self.configs), **keys}
        self.contexts = {
            node: Context(1, node, config, RecordDict(), values)
            for node, config in enumerate(self.configs.values(), start=10)
        }
        config, console = config_from_flower(values), plain_console()
        return run_config(config, flower_grid=self, console=console, report=False)

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        ids = [self._name(message) for message in messages]
        for key, message in zip(ids, messages, strict=True):
            context = self.contexts[message.metadata.dst_node_id]
            name = context.node_config["name"]
            self.script.pop(message.content.get("config", {}).get("server-round"), dict)()
            if (delay_s := self.delays_s.get(name, 4)) < message.metadata.ttl:
                self.replies[key] = self.time_s + delay_s, self._answer(name, message, context)
        return ids

    def _answer(self, name, message, context):
        try:
            reply = app(message, context)
        except Exception as error:  # As Flower does.
            return Message(Error(2, str(error)), reply_to=message)
        if reply.has_error():
            return reply
        self.tamper(name, reply.content)
        if len(said := reply.content.get(DATA, ())) > 1:
            self.censuses[name] += 1
            self.said.append(str(dict(said)))
        return reply

    def pull_messages(self, message_ids):
        due = [key for key in message_ids if key in self.replies]
        return [self.replies.pop(key)[1] for key in due if self.replies[key][0] <= self.time_s]

    def send_and_receive(self, messages, *, timeout=None):
        raise AssertionError("it polls every 3 s, which would overshoot deadlines")
