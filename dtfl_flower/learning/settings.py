"""Settings of the data, its split over devices, and local training."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings

BUILT_IN_DATASETS = ("digits", "mnist", "fashion-mnist", "cifar10")
BUILT_IN_MODELS = ("mlp", "2nn", "lenet", "cnn", "resnet18")


class DataSettings(Settings):
    dataset: str = "digits"
    """`digits`, `mnist`, `fashion-mnist`, `cifar10`, a Hugging Face name, a `.npz` file or
    `module:callable`."""
    data_dir: str = ""
    """A folder that holds the data set's files, so that nothing is downloaded."""
    standardise: bool = True
    """Scale inputs to zero mean and unit deviation; `false` leaves images in [0, 1]."""


class PartitionSettings(Settings):
    partition: Literal["iid", "dirichlet", "shards", "labels", "sampled"] = "iid"
    """How the training set is split over devices."""
    dirichlet_alpha: float = Field(0.5, gt=0)
    """Concentration of `dirichlet`; smaller is more skewed."""
    dirichlet_balance: bool = False
    """Stop giving classes to a device once it has an average share, as NIID-Bench does."""
    shards_per_client: int = Field(2, ge=1)
    """Label-sorted shards for each device under `shards`."""
    labels_per_client: int = Field(2, ge=1)
    """Classes for each device under `labels`."""
    samples_per_client: int = Field(0, ge=0)
    """The most examples a device holds; 0 is no cap. `sampled` needs it."""


class TrainingSettings(Settings):
    local_epochs: int = Field(1, ge=1)
    """Passes over its data that a device makes in a round."""
    batch_size: int = Field(32, ge=1)
    """Examples in a local step."""
    learning_rate: float = Field(0.05, gt=0)
    """Step size of local SGD."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """Momentum of local SGD, which starts from zero each round."""
    weight_decay: float = Field(0.0, ge=0)
    """L2 penalty of local SGD."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where training and evaluation run; `auto` takes a GPU if there is one."""
