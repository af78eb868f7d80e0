"""Has real nodes agree on what their data means, and leaves out those whose data does not fit."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError

from dtfl_flower.config.schema import DEFAULTS, Config
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.data.agreement import agree
from dtfl_flower.data.census import Census
from dtfl_flower.data.notes import node_notes, scale_notes, schema_notes
from dtfl_flower.data.schema import Schema
from dtfl_flower.node.holding import DATA
from strategies.channels.live import PULL_INTERVAL_S, LiveChannel, _Sent
from strategies.planning.patience import UNTIMED_PATIENCE_S
from strategies.protocol.contract import INTRODUCE, LONGEST_NAME, printable
from twins.base.errors import InputError

MAX_CENSUS_BYTES = 2**26
MAX_CLASSES = 10_000
LONGEST_CAUSE = 1000
_LOG = logging.getLogger("dtfl")


@dataclass(frozen=True)
class _Holding:
    """What a node last said of its own data. Without any, it has no stamp."""

    stamp: str = ""
    census: Census | None = None
    fault: str = ""


class AdmittingChannel(LiveChannel):
    """A node is invited only while its data is known to fit. Until then, queries ask about it.

    `schema` goes with all work, so that a node that has restarted needs nothing more.
    """

    def __init__(self, grid: Grid, config: Config) -> None:
        super().__init__(grid, config.nodes, config.num_clients, config.uplink == "shared")
        self._config, self._decided = config, False
        self.schema: Schema | None = None
        self._told: ConfigRecord | None = None
        self.notes: list[str] = []
        self._holdings: dict[int, _Holding] = {}
        self._admitted: set[int] = set()
        self._causes: dict[str, str] = {}
        """Why each device that is left out is, as it was last announced."""

    def agree(self) -> Schema | None:
        """Hear the nodes. Return their schema, or None if they take parts of the run's data set."""
        if self._wants_census():
            self.await_devices(math.inf)
        give_up_s, config = self.now_s() + self._census_wait_s, self._config
        # A node that is still to be heard may hold classes that no other does.
        while self._holders() and self._awaits_a_node() and self.now_s() < give_up_s:
            self._listen(self.now_s() + PULL_INTERVAL_S)
            self._query_newcomers()
        holders = self._holders()
        if not (config.nodes_hold_data or 0 < len(self._holdings) <= 2 * len(holders)):
            self.adopt(None)
            return None
        censuses = {name: own.census for name, own in holders.items() if own.census}
        if not censuses:
            faults = [f"{name}: {own.fault}" for name, own in sorted(holders.items())[:5]]
            cause = "; ".join(faults) or "none has `data` in its node config"
            raise InputError(f"no node holds usable data: {cause}")
        self.adopt(schema := agree(censuses, config, config.model, "the nodes' data"))
        fitting = {name: each for name, each in sorted(censuses.items()) if not schema.misfit(each)}
        chosen = kind_of(config) == "auto" and not config.classes
        notes = [*node_notes(schema, fitting), *schema_notes(schema, fitting.values(), chosen)]
        self.notes = [printable(note, len(note)) for note in notes]
        return schema

    def adopt(self, schema: Schema | None) -> None:
        """Hold the nodes to a schema that is settled already, or to having no data of their own."""
        self.schema, self._decided = schema, True
        self._told = ConfigRecord({"schema": schema.model_dump_json()}) if schema else None
        for node, own in list(self._holdings.items()):
            if schema and schema.classes and own.census and own.census.targets:
                # With another stamp it is asked again, now that the kind of task is known.
                self._holdings[node] = replace(own, stamp=f"{own.stamp}?")
            self._judge(node)

    @property
    def _census_wait_s(self) -> float:
        return min(self._settings.absence_s, max(self._settings.wait_s, UNTIMED_PATIENCE_S))

    def _awaits_a_node(self) -> bool:
        """A node whose name another has taken must speak again to get one of its own."""
        heard = self._holdings.keys() & self._connected.keys()
        return bool(self._sent) or any(self.device_of(node) is None for node in heard)

    def _holders(self) -> dict[str, _Holding]:
        devices = ((self.device_of(node), own) for node, own in self._holdings.items())
        return {self.name(d): own for d, own in devices if own.stamp and d is not None}

    def _wants_census(self) -> bool:
        if self._decided:
            return self.schema is not None and self.schema.is_agreed
        return self._config.nodes_hold_data or self._config.dataset == DEFAULTS["dataset"]

    def _push(self, messages: Sequence[Message]) -> dict[int, _Sent]:
        for message in messages:
            node = message.metadata.dst_node_id
            if INTRODUCE not in message.content:
                record = self._told
            elif node in self._admitted:
                record = None
            else:
                known, wanted = self._holdings.get(node, _Holding()), self._wants_census()
                record = ConfigRecord({"stamp": known.stamp, "census": wanted})
                if self.schema:  # Few labels may look like another kind than all of them did.
                    record["kind"] = self.schema.kind
                if wanted:  # Reading the data may take long.
                    message.metadata.ttl = max(self._settings.wait_s, UNTIMED_PATIENCE_S)
            if record:
                message.content = RecordDict({**message.content, DATA: record})
        return super()._push(messages)

    def _receive(self, sent: _Sent, message: Message) -> None:
        node, was_asked = sent.node_id, sent.node_id not in self._admitted
        super()._receive(sent, message)
        if message.has_error():  # Its data may have changed.
            self._admitted.discard(node)
        elif was_asked and sent.orders is None and node in self._answering:
            said = message.content.config_records.get(DATA, ConfigRecord())
            if node not in self._holdings or said.keys() != {"stamp"}:
                self._holdings[node] = self._holding(dict(said))
            if self._decided:
                self._judge(node)
                if "census" in said and node in self._admitted:
                    self._compare_scale(node)
        elif was_asked and self._decided:
            self._answering.discard(node)

    def _holding(self, said: dict[str, Any]) -> _Holding:
        stamp, text = printable(str(said.get("stamp", ""))), str(said.get("census", ""))
        if "census" not in said:
            return _Holding(stamp, fault=printable(str(said.get("fault", "")), LONGEST_CAUSE))
        if len(text) > MAX_CENSUS_BYTES:
            return _Holding(stamp, fault=f"its census takes over {MAX_CENSUS_BYTES >> 20} MiB")
        try:
            census = Census.model_validate_json(text)
        except ValidationError:
            return _Holding(stamp, fault="its census is unsound")
        if census.examples > (limit := self._settings.max_samples):
            fault = f"it claims {census.examples} examples; nodes.max-samples is {limit}"
            return _Holding(stamp, fault=fault)
        if len(census.classes) > MAX_CLASSES and not self._config.classes:
            return _Holding(stamp, fault=f"it has over {MAX_CLASSES:,} classes; set classes")
        text_column = census.text.column if census.text else ""
        names = map(
            str,
            (
                *census.label.split(", "),
                text_column,
                *census.classes,
                *census.targets,
                *census.columns,
            ),
        )
        if not all(name.isprintable() and len(name) <= LONGEST_NAME for name in names):
            fault = f"its columns and classes need printable names of up to {LONGEST_NAME} letters"
            return _Holding(stamp, fault=fault)
        return _Holding(stamp, census)

    def _judge(self, node: int) -> None:
        if (device := self.device_of(node)) is None:
            return
        name, cause = self.name(device), self._misfit(self._holdings[node])
        before = self._causes.pop(name, "")
        if cause:
            self._causes[name] = cause
            self._answering.discard(node)  # So it is asked again, from time to time.
            self._unfit.add(node)
        else:
            self._admitted.add(node)
        self._expected_nodes = self._config.num_clients - len(self._causes)
        if cause and cause != before:
            cause = printable(cause[:LONGEST_CAUSE], LONGEST_CAUSE)
            _LOG.warning("%s is left out until its data changes: %s.", name, cause)
        elif before and not cause:
            _LOG.info("%s now takes part.", name)

    def _compare_scale(self, node: int) -> None:
        device, census = self.device_of(node), self._holdings[node].census
        if self.schema and census and device is not None:
            for note in scale_notes(self.schema, self.name(device), census):
                _LOG.warning("%s", note)

    def _misfit(self, holding: _Holding) -> str:
        if self.schema is None:
            own = f"it has `data` of its own, but the run's dataset is {self._config.dataset}"
            return own if holding.stamp else ""
        if not holding.stamp:
            return "the other nodes hold their own data, but its node config has no `data`"
        if not self.schema.is_agreed:
            return ""
        return self.schema.misfit(holding.census) if holding.census else holding.fault or "unread"
