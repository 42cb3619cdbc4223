"""`gpu_config`. The reference page is generated from the descriptions here."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from gpu_spawner.core.documents import InputError
from gpu_spawner.core.names import select_models, words
from gpu_spawner.core.quantity import parse_quantity
from gpu_spawner.core.taints import QUALIFIED_NAME, Toleration

Place = tuple[str | int, ...]


class ConfigError(InputError):
    """Each problem, with its place in the configuration."""

    def __init__(self, problems: Sequence[tuple[Place, str]]) -> None:
        self.problems = problems
        super().__init__("\n".join(f"{describe_place(place)}: {problem}" for place, problem in problems))


def describe_place(place: Place) -> str:
    return "gpu_config" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word[:100].lower(), list(valid), n=1, cutoff=0)[0]


def _taint(text: str) -> str:
    Toleration.parse(text)
    return text


def _size(value: object) -> str:
    size = parse_quantity(str(value))
    if size < 2**20:
        raise ValueError(f"{value} is less than 1Mi: write a size such as 8Gi")
    return str(value).strip()


def _resource_name(text: str) -> str:
    if "/" not in text or not re.fullmatch(QUALIFIED_NAME, text, re.ASCII):
        raise ValueError("not the name of an extended resource, such as nvidia.com/a100")
    return text


def _object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError(f"{text[:80]!r} is not a Kubernetes name: use lower case, digits, '-' and '.'")
    return text


def _model_name(value: object) -> str:
    # YAML reads a bare 3070 as a number.
    if isinstance(value, bool) or not isinstance(value, str | int) or not words(str(value)[:200]):
        raise ValueError("not the name of a model, such as A100")
    return str(value).strip()


ModelName = Annotated[str, Field(max_length=100), BeforeValidator(_model_name)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: object) -> object:
        """Keys ignore case, and a key with nothing after it counts as left out."""
        if not isinstance(data, Mapping):
            return {} if data is None else data
        tidied = {}
        for key, value in data.items():
            known = str(key).strip().lower()
            if known in tidied:
                raise ValueError(f"{known} is given twice")
            if known not in cls.model_fields:
                tidied[key] = value
            elif value is not None:
                tidied[known] = value
        return tidied


class ModelSettings(_Section):
    label: str | None = Field(None, max_length=100, description="The model's name in the form.")
    description: str | None = Field(None, max_length=500, description="A hint shown under the name.")
    override: dict[str, Any] = Field(
        {}, description="KubeSpawner settings for this model's pods, applied after `pod.override`."
    )


class PodSettings(_Section):
    runtime_class: Annotated[str, AfterValidator(_object_name)] | None = Field(
        None, description="The `runtimeClassName`, for nodes whose default runtime does not provide GPUs."
    )
    shm_size: Annotated[str, BeforeValidator(_size)] | None = Field(
        None,
        description="The size of the memory-backed `/dev/shm`, such as `8Gi`. "
        "Unset, only the pod's memory limit bounds it.",
    )
    override: dict[str, Any] = Field(
        {}, description="KubeSpawner settings, as in a profile's `kubespawner_override`, applied after it."
    )


class GpuConfig(_Section):
    tolerate: list[Annotated[str, AfterValidator(_taint)]] = Field(
        [],
        description="Taints, written `key=value:Effect`, that GPU pods tolerate and CPU pods do not, beside "
        "the vendors' own GPU taints. A value or effect that is left out matches any.",
    )
    keep_cpu_tolerations: bool = Field(
        False, description="Leave the site's GPU tolerations on CPU pods: for a cluster with no CPU nodes."
    )
    watch: Annotated[
        Literal["cluster", "namespace"], BeforeValidator(lambda value: str(value).strip().lower())
    ] = Field(
        "cluster",
        description="Whose pods the hub reads. With `namespace`, only its own, and free counts are unknown.",
    )
    models: dict[ModelName, ModelSettings] = Field(
        {},
        description="Settings by model. A key matches as `gpu_model` does; of several, the later one wins.",
    )
    pod: PodSettings = Field(PodSettings(), description="Settings for every GPU pod, and for no other.")
    resources: dict[Annotated[str, AfterValidator(_resource_name)], ModelName] = Field(
        {}, description="The site's own GPU resource names, and the model of each."
    )

    @cached_property
    def tolerations(self) -> tuple[Toleration, ...]:
        return tuple(map(Toleration.parse, self.tolerate))

    def model_keys(self, model: str, all_models: Collection[str]) -> tuple[str, ...]:
        """The keys of `models` that apply to a model."""
        return tuple(key for key in self.models if model in select_models(key, all_models))

    def overrides(self, model_keys: Iterable[str] = ()) -> list[dict[str, Any]]:
        """The KubeSpawner overrides of a GPU pod, in order."""
        return [self.pod.override, *(self.models[key].override for key in model_keys)]


def parse_config(data: object) -> GpuConfig:
    try:
        return GpuConfig.model_validate(data)
    except ValidationError as error:
        raise ConfigError([_explain(problem) for problem in error.errors()]) from None


def _explain(problem: Mapping[str, Any]) -> tuple[Place, str]:
    place = tuple(part for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        sections: dict[object, type[_Section]] = {"pod": PodSettings, "models": ModelSettings}
        section = sections[place[0]] if len(place) > 1 else GpuConfig
        return place, f"unknown key; the nearest valid one is {nearest(place[-1], section.model_fields)}"
    if problem["type"] == "model_type":
        return place, "should be a mapping of keys to values"
    return place, problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
