"""The types of the values in `gpu_config`. They accept any spelling that has only one meaning."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from gpu_spawner.gpus.discovery import Mode
from gpu_spawner.gpus.names import words
from gpu_spawner.k8s.quantity import parse_quantity
from gpu_spawner.k8s.taints import LABEL_VALUE, QUALIFIED_NAME, Toleration

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([dhms]) *"
_LONGEST_DAYS = 366


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: object) -> object:
        """Makes keys case-insensitive, and treats a key with no value as left out."""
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


def _taint(text: str) -> str:
    Toleration.parse(text)
    return text


def _size(value: object) -> str:
    size = parse_quantity(str(value))
    if size < 2**20:
        raise ValueError(f"{value} is less than 1Mi: write a size such as 8Gi")
    return str(value).strip()


def _cpus(value: object) -> str:
    text = str(value).strip()
    if not Decimal("0.1") <= parse_quantity(text) <= 10_000:
        raise ValueError(f"{text} is not between 0.1 and 10000: write a number of CPUs, such as 8")
    return text


def _memory(value: object) -> str:
    """As in KubeSpawner's `mem_guarantee`, `G` is the same as Kubernetes' `Gi`."""
    text = re.sub(r"(?<=[0-9]) *([KMGT])(i|B|iB)?$", r"\1i", str(value)[:100].strip())
    if not 2**27 <= parse_quantity(text) <= 2**50:
        raise ValueError(f"{str(value)[:40]} is not between 128M and 1024T: write a size such as 60G")
    return text


def _image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9\[][!-~]{0,511}", text):
        raise ValueError(f"{text[:80]!r} is not the name of an image, such as quay.io/jupyter/r-notebook:4")
    return text


def parse_duration(value: object) -> float:
    text = str(value)[:100].strip().lower()
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ValueError(f"{text!r} is not a duration: write it as 40s, 15m or 2h")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if not 0 < seconds <= _LONGEST_DAYS * _SECONDS["d"]:
        raise ValueError(f"{text} must be more than 0s and at most {_LONGEST_DAYS}d")
    return seconds


def _resource_name(text: str) -> str:
    if "/" not in text or not re.fullmatch(QUALIFIED_NAME, text, re.ASCII):
        raise ValueError("not the name of an extended resource, such as nvidia.com/a100")
    return text


def _object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError(f"{text[:80]!r} is not a Kubernetes name: use lower case, digits, '-' and '.'")
    return text


def _label_key(text: str) -> str:
    if not re.fullmatch(QUALIFIED_NAME, text, re.ASCII):
        raise ValueError(f"{text[:80]!r} is not the name of a label")
    return text


def _label_value(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if not isinstance(value, str | int) or not re.fullmatch(f"({LABEL_VALUE})?", text, re.ASCII):
        raise ValueError(f"{text[:80]!r} cannot be a label's value: use up to 63 letters, digits, '-_.'")
    return text


def _ledger_url(text: str) -> str:
    """Checks `ledger_url`. The errors do not quote the value, because it may contain a password."""
    scheme, is_url, rest = (text := text.strip()).partition("://")
    if is_url and not re.fullmatch(r"(sqlite|postgres|postgresql)(\+\w+)?|(mysql|mariadb)\+\w+", scheme):
        raise ValueError(
            "should be a file's path, or start with sqlite:///, postgresql:// or mysql+pymysql://"
        )
    if (
        not text
        or ":memory:" in text
        or (is_url and scheme.startswith("sqlite") and not re.match("/.", rest))
    ):
        raise ValueError("should name a file, as in sqlite:////srv/jupyterhub/gpu-spawner.sqlite")
    return text


def _model_name(value: object) -> str:
    # YAML reads a bare 3070 as a number.
    if isinstance(value, bool) or not isinstance(value, str | int) or not words(str(value)[:200]):
        raise ValueError("not the name of a model, such as A100")
    return str(value).strip()


def _name(value: object) -> object:
    return str(value).strip() if isinstance(value, str | int) and not isinstance(value, bool) else value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Word = BeforeValidator(lambda value: str(value).strip().lower())
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)

Count = Annotated[int, Field(ge=0, le=10_000), BeforeValidator(_not_a_flag)]
Cpus = Annotated[str, BeforeValidator(_cpus), WithJsonSchema({"type": ["number", "string"]})]
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": "string", "pattern": f"^(?i:{_DURATION_PART})+$"}),
]
"""A duration such as `15m`, converted to seconds."""
Hours = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Image = Annotated[str, AfterValidator(_image)]
LabelKey = Annotated[str, AfterValidator(_label_key)]
LabelValue = Annotated[str, BeforeValidator(_label_value)]
LedgerUrl = Annotated[str, AfterValidator(_ledger_url)]
Memory = Annotated[str, BeforeValidator(_memory)]
Money = Annotated[float, Field(ge=0, le=10**12, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
ModeName = Annotated[Mode, Word]
ModelName = Annotated[str, Field(max_length=100), BeforeValidator(_model_name)]
Name = Annotated[str, Field(min_length=1, max_length=255), BeforeValidator(_name)]
ObjectName = Annotated[str, AfterValidator(_object_name)]
ResourceName = Annotated[str, AfterValidator(_resource_name)]
Size = Annotated[str, BeforeValidator(_size)]
TaintText = Annotated[str, AfterValidator(_taint)]
