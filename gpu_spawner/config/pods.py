"""The parts of `gpu_config` that say what a GPU pod gets."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from gpu_spawner.config.fields import Cpus, Image, Memory, Money, ObjectName, Section, Size
from gpu_spawner.config.queues import Scheduler


class PerGpu(Section):
    cpu: Cpus | None = Field(None, description="CPUs for each card, such as `8`.")
    memory: Memory | None = Field(
        None, description="Memory for each card, such as `60G`. As in KubeSpawner, `G` means GiB."
    )


class ModelSettings(Section):
    label: str | None = Field(None, max_length=100, description="The name that the form shows for the model.")
    description: str | None = Field(
        None, max_length=500, description="A hint that the form shows beside the name."
    )
    override: dict[str, Any] = Field(
        {}, description="KubeSpawner settings for this model's pods, applied after `pod.override`."
    )
    images: dict[Image, Image] = Field(
        {}, description="Entries that are added to `pod.images` for this model, or replace those there."
    )
    per_gpu: PerGpu | None = Field(
        None,
        description="The least CPU and memory that a server gets with each whole card. A share or a MIG "
        "slice gets its fraction of that. A profile may ask for more.",
    )
    price_per_hour: Money | None = Field(
        None,
        description="The price of a whole card for an hour. A server keeps the price that it started with.",
    )


class PodSettings(Section):
    runtime_class: ObjectName | None = Field(
        None, description="The `runtimeClassName`, for nodes whose default runtime does not provide GPUs."
    )
    shm_size: Size | None = Field(
        None,
        description="The size of the memory-backed `/dev/shm`, such as `8Gi`. By default only the pod's "
        "memory limit bounds it.",
    )
    allow_host_ipc: bool = Field(
        False,
        description="Offer GPUs that are shared by GKE's MPS. Their pods get `hostIPC`, "
        "so users on one node can read each other's shared memory.",
    )
    override: dict[str, Any] = Field(
        {},
        description="KubeSpawner settings for GPU pods. They are written like a profile's "
        "`kubespawner_override`, and applied after it.",
    )
    images: dict[Image, Image] = Field(
        {},
        description="Maps each CPU image to the image that a GPU server runs instead. An image that is not "
        "listed stays as it is.",
    )
    scheduler: Scheduler | None = Field(
        None, description="A batch scheduler. GPU pods then wait in its queue instead of in the hub's line."
    )


def image_problems(
    pod: PodSettings, models: Mapping[str, ModelSettings]
) -> Iterator[tuple[tuple[str, ...], str]]:
    sections: dict[tuple[str, ...], PodSettings | ModelSettings] = {("pod",): pod}
    sections |= {("models", key): settings for key, settings in models.items()}
    has_images = any(each.images for each in sections.values())
    for place, section in sections.items():
        if has_images and "image" in section.override:
            problem = "this would replace every image, whatever `images` says"
            yield (*place, "override", "image"), f"{problem}: list each under `{'.'.join(place)}.images`"
        # A pod is edited more than once, so a chain would be followed.
        images = pod.images | section.images if section.images else {}
        for old, new in images.items():
            if images.get(new, new) != new and (old in section.images or new in section.images):
                problem = f"{old} becomes {new}, which is itself replaced"
                yield (*place, "images"), f"{problem}: map each to the image that should run"
