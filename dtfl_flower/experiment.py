"""The parts of a run that follow from its config: data, model, clients and fleet."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from dtfl_flower.config.migration import TWIN_START_WIDTH, grows_by_default
from dtfl_flower.config.references import is_reference
from dtfl_flower.config.schema import DEFAULT_NUM_CLIENTS, Config
from dtfl_flower.data.datasets import Dataset, shared_dataset
from dtfl_flower.data.model_inputs import declared_schema
from dtfl_flower.data.partitions import partition
from dtfl_flower.data.schema import Schema
from dtfl_flower.data.stored_task import StoredTask, rules_of
from dtfl_flower.data.validation import without_validation
from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.description import describe_adapted
from dtfl_flower.tasks.models.built_in import require_repeatable, starts_at_random
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.frozen import Frozen
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.algorithms.choice import algorithm_of
from dtfl_flower.training.clients import Clients
from dtfl_flower.training.task_choice import task_of
from simulation.fleets.fleet import Fleet, ideal_fleet, square_fleet, synthetic_fleet, trace_fleet
from strategies.planning.estimator import Estimator
from strategies.protocol.client_algorithm import Load
from strategies.rounds.growth import why_no_growth
from strategies.settings import PruningSettings
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import SubModelPolicy
from twins.base.errors import InputError
from twins.radio import Uplink


@dataclass
class Experiment:
    """Each part is built when first needed. A strategy's factory receives one of these."""

    config: Config
    known_schema: Schema | None = None
    """What the nodes agreed on, or a finished run stored. With it, the model needs no data."""
    nodes_notes: Sequence[str] = ()
    """What was decided in agreeing on it."""

    @cached_property
    def schema(self) -> Schema:
        if self.known_schema or not self.config.nodes_hold_data:
            return self.known_schema or self.data.schema
        return declared_schema(self.config, self.config.model)

    @property
    def stored_task(self) -> StoredTask:
        config = self.config
        return StoredTask(rules=rules_of(config), on_nodes=config.nodes_hold_data, data=self.schema)

    @property
    def classes(self) -> list[Any]:
        return self.schema.classes

    @property
    def data_fingerprint(self) -> str:
        """Of nodes' own data, only what they agreed on is known."""
        if self.config.nodes_hold_data:
            return f"{zlib.crc32(self.schema.model_dump_json().encode()):08x}"
        return self.data.fingerprint

    @property
    def data_notes(self) -> list[str]:
        return list(self.nodes_notes) if self.config.nodes_hold_data else self.data.notes

    @cached_property
    def data(self) -> Dataset:
        return shared_dataset(self.config)

    @cached_property
    def model(self) -> nn.Module:
        """The model with its starting weights."""
        return self._new_model()

    @cached_property
    def frozen(self) -> Frozen:
        """What rounds do not exchange. A resumed run gives the model its checkpoint's."""
        return Frozen(self.model, self.task.exchanged(self.model))

    def _new_model(self) -> nn.Module:
        config = self.config
        return self.task.build_model(
            config.model, self.input_shape, self.schema.outputs, config.seed
        )

    def check_model(self) -> None:
        if is_reference(name := self.config.model):
            require_repeatable(name, self.model, copy_model(self._new_model()), self.input_shape)

    @cached_property
    def task(self) -> Task:
        return task_of(self.config, self.schema)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.schema.input_shape

    @cached_property
    def layout(self) -> ModelLayout:
        return self._described(prunable=False)

    @cached_property
    def _coupled_layout(self) -> ModelLayout:
        return self.layout if isinstance(self.model, Adapted) else self._described(prunable=True)

    def _described(self, prunable: bool) -> ModelLayout:
        layout: ModelLayout
        if isinstance(self.model, Adapted) and (text := self.schema.text):
            layout = describe_adapted(self.model, text.usual_length)
        else:
            layout = describe_model(self.model, self.input_shape, prunable)
        layout = layout.sending(set(self.task.exchanged(self.model)))
        true_mbit = layout.cost(None, 1).upload_bytes * 8e-6
        load = Load.of(algorithm_of(self.config))
        return replace(layout, wire_scale=self.config.model_mbit / true_mbit or 1.0, load=load)

    def policy(
        self, pruning: PruningSettings | None = None, choices: tuple[float, ...] = ()
    ) -> SubModelPolicy:
        """Return how sub-models are cut; by default, they are not."""
        pruning = pruning or PruningSettings(min_width=1.0)
        config, awake = self.config, self.start_width
        cuts = awake < 1 or (pruning.mode == "structured" and pruning.min_width < 1)
        layout = self._coupled_layout if cuts else self.layout
        given = layout, pruning, config.batch_size, config.seed, choices, awake
        return SubModelPolicy(*given, compression=config.compression)

    @cached_property
    def start_width(self) -> float:
        """Growth mutes most of a model, so it is only for one that is known to be new."""
        config = self.config
        width = config.start_width or (TWIN_START_WIDTH if grows_by_default(config.values()) else 1)
        if width == 1:
            return 1.0
        reason = why_no_growth(self._coupled_layout)
        if not (reason or self._is_new):
            reason = "not all of its weights are drawn at random"
        has_begun = config.resume and Path(config.resume, "config.toml").exists()
        if reason and config.start_width and not has_begun:
            raise InputError(f"start-width: the model {config.model} cannot grow, as {reason}")
        return 1.0 if reason else width

    @property
    def _is_new(self) -> bool:
        return self._coupled_layout.starts_silent or starts_at_random(
            self.config.model, self.input_shape, self.schema.outputs, self.task.build_model
        )

    def estimator(self, policy: SubModelPolicy) -> Estimator:
        config = self.config
        window, steps = config.predictor.window, config.local_steps
        return Estimator(policy, config.local_epochs, self.uplink, window, local_steps=steps)

    @cached_property
    def fleet(self) -> Fleet:
        fleet = self._devices()
        return fleet.with_edges(self.config.hierarchy.edges) if self.config.has_edges else fleet

    def _devices(self) -> Fleet:
        config = self.config
        owners = self.data.owners if config.partition == "column" else None
        clients = owners.names if owners else []
        count = config.num_clients or len(clients) or DEFAULT_NUM_CLIENTS
        if config.fleet in ("auto", "synthetic"):
            return synthetic_fleet(count, config.seed, config.synthetic, config.hardware)
        if config.fleet == "ideal":
            return ideal_fleet(count, config.hardware)
        if config.fleet == "square":
            flops = self.layout.cost(None, 1).flops_per_sample
            return square_fleet(count, config.seed, config.square, config.hardware, flops)
        named = clients if rules_of(config) > 1 else []
        return trace_fleet(
            Path(config.fleet), config.num_clients, config.hardware, config.trace, named
        )

    @property
    def num_clients(self) -> int:
        return self.config.num_clients or len(self.fleet.names)

    @property
    def uplink(self) -> Uplink:
        if self.config.fleet == "real":
            return Uplink(self.config.uplink == "shared")
        return Uplink(self.config.uplink != "independent", self.fleet.band_mhz)

    @cached_property
    def clients(self) -> Clients:
        config = self.config
        split = partition(
            self.data.y_train, config, self.num_clients, config.seed, self.data.owners
        )
        split = without_validation(split, len(self.data.y_train), config.incentive, config.seed)
        return Clients(self.model, self.data, split, config, config.seed, self.task)

    def resolved_config(self) -> Config:
        """Return the config with every `auto` and 0 that stands for something filled in."""
        real = self.config.fleet == "real"
        return self.config.model_copy(
            update={
                "fleet": "synthetic" if self.config.fleet == "auto" else self.config.fleet,
                "resume": "",
                "uplink": "shared" if self.uplink.shared else "independent",
                "num_clients": self.config.num_clients if real else self.num_clients,
            }
        )
