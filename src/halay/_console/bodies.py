"""What the API takes and gives. These fields are public, and only ever gain new ones."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from halay._cluster.jobs import Job
from halay._cluster.request import Request, is_text
from halay._cluster.summary import Summary


def _checked_text(text: str) -> str:
    """JSON can hold what no command line or path can."""
    if not is_text(text):
        raise ValueError("Text must be valid Unicode, with no NUL character")
    return text


_Text = Annotated[str, AfterValidator(_checked_text)]


class _Body(BaseModel):
    # A misspelt field must not quietly leave the default in force.
    model_config = ConfigDict(extra="forbid", strict=True)


class NewCluster(_Body):
    name: _Text
    nodes: int = Field(Request.nodes, description="With the launcher.")
    provider: _Text = Field(Request.provider, description="local or kubernetes.")
    framework: _Text = Request.framework
    image: _Text = Field(Request.image, description="A name in the catalogue, a location, or empty for one that fits.")
    gpus: int = Field(Request.gpus, description="For each node.")
    slots: int | None = Field(Request.slots, description="For each node. By default one for each GPU, or else 1.")
    shm_size: _Text = Field(Request.shm_size, description="For each node, with its unit.")
    mounts: list[_Text] = Field([], description="Each is SOURCE[:TARGET][:ro]. SOURCE is a folder or a volume claim.")
    variables: list[_Text] = Field([], description="Each is NAME=VALUE.")
    context: _Text = Field(Request.context, description="Of the kubeconfig. Only for Kubernetes.")
    namespace: _Text = Field(Request.namespace, description="Only for Kubernetes.")


class NewSize(_Body):
    nodes: int = Field(description="With the launcher.")


class NewImage(_Body):
    name: _Text
    location: _Text = Field(min_length=1, description="A Python environment, a root folder, or a container image.")
    provider: _Text = "local"
    frameworks: list[_Text] = Field([], description="By default those found in a local image, and all for Kubernetes.")


class NewJob(_Body):
    command: _Text = Field(description="For the launcher node's shell.")


@dataclass(frozen=True)
class Clusters:
    clusters: list[Summary]
    problems: list[str]  # Why each of the others cannot be read.


@dataclass(frozen=True)
class Framework:
    name: str
    title: str


@dataclass(frozen=True)
class Frameworks:
    frameworks: list[Framework]


@dataclass(frozen=True)
class Image:
    name: str
    provider: str
    location: str
    frameworks: list[str]
    built_in: bool  # It cannot be removed.


@dataclass(frozen=True)
class Images:
    images: list[Image]


@dataclass(frozen=True)
class LatestJob:
    job: Job | None


@dataclass(frozen=True)
class Text:
    text: str
