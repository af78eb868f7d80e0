"""What goes out through a channel, and what is said of it afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import ArrayLike

from strategies.protocol.codecs import Codec
from strategies.protocol.contract import Instruction, Report
from strategies.protocol.parcels import Parcel
from strategies.submodels.policy import SubModel
from twins.base.arrays import Bools, Floats, Ints
from twins.base.errors import InputError

EXPIRY_GRACE_S = 15.0
"""How long after its deadline an order is still delivered."""
UNSET = np.array(None)


@dataclass(frozen=True)
class Orders:
    """Work for some devices, as columns over them."""

    devices: Ints
    models: Sequence[SubModel]
    ttl_s: Floats
    told: Mapping[str, list[Any]] = field(default_factory=dict)
    """By the field of `Instruction`. An entry of None leaves it to the device."""
    trains: bool = True
    """Otherwise the devices score the model."""
    grace_s: float = 0.0
    """The end of each wait that a device cannot count on."""
    lasting: bool = False
    """The answers count in whichever round they come, and a checkpoint keeps them."""
    api: Literal["train", "fit"] = "train"
    messages: Sequence[Message] | None = None
    """What these were read from, if real nodes are to get exactly that."""
    parcels: Sequence[Parcel] = ()
    """One for each device, if they train under a client algorithm."""

    @classmethod
    def of(
        cls, devices: Ints, models: SubModel | list[SubModel], wait_s: ArrayLike, **told: Any
    ) -> Self:
        """Each value is for all of the devices, or has an entry for each."""
        models = models if isinstance(models, list) else [models] * len(devices)
        ttl_s = np.broadcast_to(np.add(wait_s, EXPIRY_GRACE_S), len(devices))
        return cls(devices, models, ttl_s).telling(**told)

    @property
    def waits_s(self) -> Floats:
        return self.ttl_s - EXPIRY_GRACE_S

    def telling(self, **told: Any) -> Self:
        shape = self.devices.shape
        columns = {name: np.broadcast_to(values, shape).tolist() for name, values in told.items()}
        models = self.models
        if left_out := columns.pop("left_out", None):
            models = [each.leaving_out(own) for each, own in zip(models, left_out, strict=True)]
        if taken := columns.keys() & Codec.__annotations__:
            raise InputError(
                f"strategy: a plan cannot tell {min(taken)}, which the settings decide"
            )
        return replace(self, models=models, told={**self.told, **columns})

    def on_devices(self) -> Self:
        """Return these with each model as its devices decode it."""
        decoded = {model: model.on_device() for model in set(self.models)}
        return replace(self, models=[decoded[model] for model in self.models])

    def column(self, name: str, default: Any = None) -> list[Any]:
        if name not in self.told:
            return [default] * len(self.devices)
        return [default if value is None else value for value in self.told[name]]

    def instruction(self, row: int) -> Instruction:
        model, told = self.models[row], {name: values[row] for name, values in self.told.items()}
        if model.mask:
            mask = model.mask.to_bytes(bool(model.codec.down_bits))
            told |= {"mask": mask, "activation_scaling": model.scaling}
        return Instruction(**told, **vars(model.codec))

    def within(self, abilities: Bools) -> Self:
        """Leave out what devices with these abilities, [device, ability], cannot follow."""
        if abilities.all():
            return self
        shrinks, limits_steps, stops = abilities.T
        needs = {"local_steps": limits_steps, "full_batch": limits_steps, "time_budget_s": stops}
        heeded = {name: np.where(able, self.column(name), UNSET) for name, able in needs.items()}
        return self.telling(**heeded, padded=np.where(shrinks, self.column("padded"), True))

    @classmethod
    def of_rows(cls, rows: Sequence[tuple["Orders", int]]) -> "Orders":
        """Return the given row of each of some orders of one kind."""
        names = {name for told in {id(o): o.told for o, _ in rows}.values() for name in told}
        return replace(
            rows[0][0],
            devices=np.array([orders.devices[row] for orders, row in rows]),
            models=[orders.models[row] for orders, row in rows],
            ttl_s=np.array([orders.ttl_s[row] for orders, row in rows]),
            told={n: [o.told[n][r] if n in o.told else None for o, r in rows] for n in names},
            messages=None,
            parcels=[orders.parcels[row] for orders, row in rows if orders.parcels],
        )


@dataclass(slots=True)
class Reply:
    """A device's answer, without the arrays: those go to an aggregator."""

    device: int
    num_examples: float = 0
    report: Report = field(default_factory=Report)
    metrics: Mapping[str, Any] = field(default_factory=dict)
    content: RecordDict | None = None
    """All of it, if it came as a message."""
    error: str | None = None
    rejection: str | None = None
    """Why it is unsound, if it is."""
    elapsed_s: float = 0.0
    """From invitation to arrival, on the server's clock."""
    parcel: Parcel | None = None
