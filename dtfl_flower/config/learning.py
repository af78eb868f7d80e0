"""Settings of the data, and its split over devices."""

import re
from typing import Literal, get_args

from pydantic import Field, field_validator

from twins.settings import Settings

BUILT_IN_DATASETS = ("digits", "mnist", "fashion-mnist", "cifar10")
ON_NODES = "on-nodes"
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".data", ".csv.gz", ".tsv.gz", *PARQUET_SUFFIXES)
GRU = "gru"
BUILT_IN_MODELS = ("mlp", "2nn", "lenet", "cnn", "resnet18", GRU)
PRETRAINED = "hf:"
"""Begins the name of a model of Hugging Face's, or of a folder that holds one."""


Kind = Literal["auto", "classification", "regression", "next-token"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class DataSettings(Settings):
    task: str = "auto"
    """`classification`, `regression`, `next-token` or `module:callable`. `auto` tells the first two
    apart by the labels."""
    dataset: str = "digits"
    """`digits`, `mnist`, `fashion-mnist`, `cifar10`, a Hugging Face name, a `.npz`, CSV or Parquet
    file, a folder or `module:callable`. It becomes `on-nodes` if SuperNodes hold their own."""
    data_dir: str = ""
    """A folder that holds the data set's files, so that nothing is downloaded."""
    standardise: bool = True
    """Scale inputs to zero mean and unit deviation; `false` leaves images in [0, 1]. Token ids
    are never scaled."""
    label_column: str = ""
    """The column that holds the labels, if it is not called `label`, `target` or `class`.
    Regression takes several, as in `"height, weight"`."""
    text_column: str = ""
    """The column of text that the model reads. By default it is the only one with sentences."""
    text_length: int = Field(0, ge=0, le=2**16)
    """The most tokens or characters in an example. 0 is 128 tokens or 200 characters, or 40
    characters for next-token prediction."""
    client_column: str = ""
    """The column, array or folder level that names each example's client. With it, `partition`
    defaults to `column`."""
    input_columns: str = ""
    """A table's inputs, such as `"age, dose"`. `*` stands for the default, which is every column
    but the label, the client and identifiers."""

    @field_validator(
        "label_column", "input_columns", "input_shape", "classes", mode="before", check_fields=False
    )
    @classmethod
    def _as_text(cls, value: object) -> object:
        if isinstance(value, list):
            return ",".join(map(str, value))
        return str(value) if type(value) is int else value


class TaskSettings(DataSettings):
    """Where SuperNodes hold their own data, what they would otherwise agree on."""

    input_shape: str = ""
    """One example's shape on SuperNodes that hold their own data, such as `"1,28,28"`. By default
    it is that of most nodes."""
    classes: str = ""
    """Their labels in order, such as `"cat,dog"`, or how many there are if they count from 0. By
    default they are those that the nodes hold before round 1."""

    @field_validator("input_shape")
    @classmethod
    def _check_shape(cls, value: str) -> str:
        if value and not re.fullmatch(r"[1-9]\d{0,5}( *[,x] *[1-9]\d{0,5}){0,2}", value.strip()):
            raise ValueError("it should read like '1,28,28' or '30'")
        return value

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, value: str) -> str:
        names = _class_names(value)
        if value and (len(names) < 2 or "" in names or len(set(names)) < len(names)):
            raise ValueError("it should name at least two different classes, or count them")
        return value

    @property
    def nodes_hold_data(self) -> bool:
        return self.dataset == ON_NODES or bool(self.classes or self.input_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = tuple(map(int, re.findall(r"\d+", self.input_shape)))
        return (1, *sizes) if len(sizes) == 2 else sizes

    @property
    def class_names(self) -> list[str]:
        return _class_names(self.classes)


def _class_names(classes: str) -> list[str]:
    if re.fullmatch(r"\d{1,6}", classes.strip()):
        return [str(label) for label in range(int(classes))]
    return [name.strip() for name in classes.split(",")]


class PartitionSettings(Settings):
    partition: Literal["iid", "dirichlet", "shards", "labels", "sampled", "column"] = "iid"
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
