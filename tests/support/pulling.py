"""Pulls the replies of scripted nodes, on a clock that moves only when the server waits."""


class InstantPuller:
    def __init__(self, courier):
        self.grid, self.pulled = courier.grid, None

    def ask(self, message_ids):
        self.pulled = self.grid.pull_messages(list(message_ids))

    def collect(self, timeout_s):
        pulled, self.pulled = self.pulled or None, None
        self.grid.time_s += 0 if pulled else max(timeout_s, 1e-6)
        return pulled
