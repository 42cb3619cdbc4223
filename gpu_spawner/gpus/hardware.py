"""Tables of what vendors and clouds call things, and how much memory their cards have."""

import re
from collections.abc import Collection, Mapping

from gpu_spawner.gpus.names import model_of, words
from gpu_spawner.k8s.taints import Toleration

# This must match a whole name, because `nvidia.com/gpumem` and `nvidia.com/mlnxnics` are not GPUs.
_RESOURCES = re.compile(
    r"nvidia\.com/(gpu|mig-[\w.-]+?)(\.shared)?"
    r"|amd\.com/(gpu|[a-z]px_nps\d)"
    r"|gpu\.intel\.com/(i915|xe)"
    r"|(gpu|mig)\.nvidia\.com/[a-z0-9.-]*"  # gpu-spawner gives these names to DRA devices.
)
_LONGEST_RESOURCE = 317
"""Kubernetes allows no longer name, and the patterns below would be slow on one."""
# Resource names that ask for a GPU or part of one, including those that gpu-spawner does not manage. They are
# matched in lower case.
_OTHER_GPU_RESOURCES = re.compile(
    r"gpu|cuda|(^|[/_-])mig[.-]"
    # These are renamed or passed-through NVIDIA cards.
    r"|^nvidia\.com/(.*[^a-z])?((g?[abh]|[klptv]|ad|tu)\d|tesla|grid)"
    r"|/(.*[^a-z0-9])?(rtx|gtx|quadro|geforce|radeon|instinct|nvidia\d*$)"
    r"|/(.*[^a-z0-9])?(g?[abhpv][12]00|[ah]800|h20|a10g?|a[34]0|a\d000|l4|l40s?|t4|k80|mi\d{3}[ax]?)(?![a-z0-9])"
    r"|/(dri|kfd|directx)(?![a-z])"  # A generic device plugin hands out these device files.
    r"|^(hygon\.com/dcu|iluvatar\.(ai|com)/|tensor-fusion\.ai/|instaslice\.redhat\.com/)"
)
# These resources look like GPUs but are not. Sites name network cards after the GPU next to them, and Intel's
# `monitoring` resource is for metrics exporters.
_BESIDE_GPUS = re.compile(
    r"^(rdma|networking\.gke\.io[a-z.]*)/"
    r"|/.*(rdma|roce(?!s)|mlnx|infiniband|gpu-?direct|monitoring|(?<![a-z])(nics?|net|ib|efa|fuse|kvm)(?![a-z]))"
)
# These resources count memory or compute instead of cards, or need their own project's scheduler.
_PARTS_OF_CARDS = re.compile(
    r"^(aliyun\.com|koordinator\.sh|volcano\.sh|tensor-fusion\.ai|deviceclass\.resource\.kubernetes\.io)/"
    r"|/.*(mem|core|milli|percent|ratio|tiles|vram|share|quota)"
)
_DRA_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com")
_DOMAINS = {
    **dict.fromkeys(("nvidia.com", *_DRA_CLASSES), "NVIDIA"),
    "amd.com": "AMD",
    "gpu.intel.com": "Intel",
}
_USUAL_TAINT_KEYS = {"NVIDIA": "nvidia.com/gpu", "AMD": "amd.com/gpu"}
_AKS_GPU_TAINT = ("sku", "gpu")

GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
INSTANCE_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
PROVISIONER_PREFIXES = (
    "karpenter.k8s.aws/instance-gpu-",
    "eks.amazonaws.com/instance-gpu-",
    "karpenter.azure.com/sku-gpu-",
)
AUTOSCALER_LABELS = ("k8s.amazonaws.com/accelerator", "cluster-api/accelerator", "accelerator")
ALIBABA_PREFIX = "aliyun.accelerator/nvidia_"
GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"

_GPU_LABELS = re.compile(
    # Node Feature Discovery sets these labels even without a driver. AMD's PCI class 0300 is left out,
    # because old servers have an AMD display chip in that class.
    r"feature\.node\.kubernetes\.io/(pci-((030[02]_)?10de|(0380|1200)_1002)\.present|amd-v?gpu)"
    r"|gpu\.intel\.com/(device-id\..+\.present|family|cards)"
    r"|aliyun\.accelerator/nvidia_name|nvidia-device-enable"
    # Sites and smaller clouds write labels such as `gpu=on` and `example.org/gpu-model=T4`.
    r"|(.*/)?(has[-_]?|nvidia[-._]|amd[-._])?gpus?"
    r"([-._]?(node|enabled|present|count|type|class|name|product|(card-)?model))?"
)
_MODEL_LABELS = re.compile(
    r"(?i)(.*/)?(.*(gpu|accelerator|card).*)(model|type|name|product|class|kind)"
    r"|(.*/)?(gpu|accelerator)|gpu\..*/(model|class)"
)
_NO = ("false", "no", "off", "none", "0", "disable", "disabled", "cpu")
# The instance families of AWS, Azure, Google and Alibaba that have GPUs of any model.
_GPU_INSTANCE_TYPES = re.compile(
    r"(gr?|p)[2-9][a-z]*(-[a-z0-9]+)?\.(\d*x?large|metal.*)|standard_n[cdv]\d.*"
    r"|a[2-4]x?-(high|ultra|mega|edge)gpu-.+|g[24]-standard-\d+|ecs\.(ebm|scc|v|s)?gn\d.+"
)

# Each row has an instance type (in lower case, without AKS's `standard_`), its GPU model, and the memory in
# GB if the model comes in several sizes.
_INSTANCE_TYPES: tuple[tuple[str, str, int | None], ...] = (
    (r"g4dn\..+", "T4", None),
    (r"g4ad\..+", "Radeon-Pro-V520", None),
    (r"g5\..+", "A10G", None),
    (r"g5g\..+", "T4G", None),
    (r"gr?6\..+", "L4", None),
    (r"g6e\..+", "L40S", None),
    (r"gr?6f\..+", "L4-vGPU", None),
    (r"p2\..+", "K80", None),
    (r"p3\..+", "V100", 16),
    (r"p3dn\..+", "V100", 32),
    (r"p4d\..+", "A100", 40),
    (r"p4de\..+", "A100", 80),
    (r"p5\..+", "H100", 80),
    (r"p5en?\..+", "H200", None),
    (r"p6-b200\..+", "B200", None),
    (r"nc(6|12|24)r?s_v3", "V100", 16),
    (r"nd40rs_v2", "V100", 32),
    (r"nc\d+as_t4_v3", "T4", None),
    (r"nc\d+ads_a100_v4|nd96amsr_a100_v4", "A100", 80),
    (r"nd96asr_v4", "A100", 40),
    (r"nc\d+adi?s_h100_v5", "H100-NVL", None),
    (r"nd96isr_h100_v5", "H100", 80),
    (r"nd96isr_h200_v5", "H200", None),
    (r"nv6ads_a10_v5", "A10-4Q", None),
    (r"nv12ads_a10_v5", "A10-8Q", None),
    (r"nv18ads_a10_v5", "A10-12Q", None),
    (r"nv(36|72)adm?s_a10_v5", "A10-24Q", None),
    (r"nd96isr?_mi300x_v5", "Instinct-MI300X", None),
)

# How many cards an instance type has. The first entry that fits wins.
_CARDS_OF_INSTANCE_TYPES = (
    (r"(g4dn|g5|gr?6e?)\.(|2|4|8|16)xlarge|p3\.2xlarge|p5\.4xlarge", 1),
    (r"(g4dn|g5|g6e?)\.(12|24)xlarge|p3\.8xlarge", 4),
    (r"g4dn\.metal|(g5|g6e?|p5|p5en?|p6-b200)\.48xlarge|p3\.16xlarge|(p3dn|p4de?)\.24xlarge", 8),
    (r"nc6s_v3|nc(4|8|16)as_t4_v3|nc24ads_a100_v4|nc40ads_h100_v5|nv(6|12|18|36)adm?s_a10_v5", 1),
    (r"nc12s_v3|nc48ads_a100_v4|nc80adis_h100_v5|nv72ads_a10_v5", 2),
    (r"nc24r?s_v3|nc64as_t4_v3|nc96ads_a100_v4", 4),
    (r"nd40rs_v2|nd96(asr_v4|amsr_a100_v4|isr_h[12]00_v5)", 8),
)

# GKE leaves the size out of the name of the first variant that it sold.
GKE_SIZES = {"A100": 40, "V100": 16}
SOLD_IN_SEVERAL_SIZES = ("A100", "V100", "H100")

# The nominal memory in GB, for nodes with no memory label. The first entry whose words are all in the model's
# name is used.
_MEMORY_GB = {
    "vgpu": None, "h100 nvl": 94, "h100": 80, "h200": 141, "b200": 180, "gb200": 186, "rtx pro 6000": 96,
    "a2": 16, "a10": 24, "a10g": 24, "a16": 16, "a30": 24, "a40": 48, "l4": 24, "l40": 48, "l40s": 48,
    "t4": 16, "t4g": 16, "k80": 12, "p4": 8, "p40": 24, "p100": 16,
    "v520": 8, "mi210": 64, "mi300x": 192, "flex 170": 16, "max 1100": 48, "max 1550": 128,
}  # fmt: skip
_NOMINAL_GB = (1, 2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 94, 96, 128, 141, 180, 186, 192)


def is_gpu_resource(name: str, site_resources: Collection[str]) -> bool:
    return bool(_RESOURCES.fullmatch(name)) or name.removesuffix(".shared") in site_resources


def is_dra_resource(name: str) -> bool:
    return name.partition("/")[0] in _DRA_CLASSES


def count_gpus(requests: Mapping[str, int], site_resources: Collection[str]) -> int:
    return sum(amount for name, amount in requests.items() if is_gpu_resource(name, site_resources))


def may_be_gpu_resource(name: str) -> bool:
    """Whether a resource probably gives a GPU or part of one, whether or not it can be offered."""
    if _RESOURCES.fullmatch(name):
        return True
    name = name[:_LONGEST_RESOURCE].lower()
    return "/" in name and bool(_OTHER_GPU_RESOURCES.search(name)) and not _BESIDE_GPUS.search(name)


def may_count_cards(resource: str) -> bool:
    """Whether one unit of a GPU-like resource may be a whole GPU that an ordinary pod can ask for."""
    return not _PARTS_OF_CARDS.search(resource.lower())


def may_name_model(label: str, value: str) -> bool:
    """Whether a label of the site's own seems to name a model, as `example.org/gpu-type=a100` does."""
    is_number = value.isdecimal() and len(value) < 4  # A short number is a count, but `3090` is a model.
    has_digit = any(map(str.isdecimal, model_of(value))) or "titan" in value.lower()
    is_sites_own = not label.startswith("nvidia.com/")
    return is_sites_own and bool(_MODEL_LABELS.fullmatch(label)) and has_digit and not is_number


def is_sign_of_gpus(label: str, value: str) -> bool:
    """Whether a node with this label has a GPU, even if no driver or device plugin runs there."""
    if label in INSTANCE_TYPE_LABELS:
        return bool(card_of_instance_type(value) or _GPU_INSTANCE_TYPES.fullmatch(value.lower()))
    if value.lower() in _NO or not (value or label.startswith("node-role.kubernetes.io/")):
        return False
    return bool(_GPU_LABELS.fullmatch(label))


def vendor_of(resource: str) -> str:
    return _DOMAINS.get(resource.partition("/")[0], "")


def is_gpu_taint(key: str, value: str | None, site_resources: Collection[str]) -> bool:
    """Whether a taint only marks the node as having GPUs, and does not reserve it for anyone."""
    return (key, value) == _AKS_GPU_TAINT or is_gpu_resource(key, site_resources)


def tolerates_gpu_taint(toleration: Toleration, site_resources: Collection[str]) -> bool:
    return is_gpu_resource(toleration.key, site_resources) or toleration.overlaps(Toleration(*_AKS_GPU_TAINT))


def usual_toleration(resource: str) -> Toleration:
    """Tolerates the taint that nodes with this resource usually have, including nodes not yet started."""
    return Toleration(_USUAL_TAINT_KEYS.get(vendor_of(resource), resource), None, "NoSchedule")


def selects_gpu(label: str, values: Collection[str], model_label: str | None = None) -> bool:
    """Whether selecting by this label picks a kind of GPU, rather than a pool, a zone or an owner."""
    if label in INSTANCE_TYPE_LABELS:
        return all(map(card_of_instance_type, values))
    prefixes = ("nvidia.com/", "amd.com/", "beta.amd.com/", "gpu.intel.com/", "cloud.google.com/gke-gpu")
    return label.startswith((*prefixes, *PROVISIONER_PREFIXES, ALIBABA_PREFIX)) or label in (
        GKE_ACCELERATOR,
        "cloud.google.com/gke-max-shared-clients-per-gpu",
        *AUTOSCALER_LABELS,
        model_label,
    )


def describes_driver(label: str) -> bool:
    """Whether a GPU label is about the node's software: `nvidia.com/cuda.driver.major` and the like."""
    return bool(re.search(r"cuda|driver|rocm", label.rpartition("/")[2]))


def card_of_instance_type(instance_type: str) -> tuple[str, int | None] | None:
    name = instance_type.lower().removeprefix("standard_")
    return next(((model, gb) for pattern, model, gb in _INSTANCE_TYPES if re.fullmatch(pattern, name)), None)


def cards_of_instance_type(instance_type: str) -> int:
    """Returns the number of cards in an instance type, or 0 if it is not known."""
    name = instance_type.lower().removeprefix("standard_")
    return next((cards for pattern, cards in _CARDS_OF_INSTANCE_TYPES if re.fullmatch(pattern, name)), 0)


def memory_of_model(model: str) -> int | None:
    parts = words(model)
    for part in parts:
        # A vGPU profile (`A10-8Q`) gives its size too. The size in a GH200's name is its CPU's memory.
        if (size := re.fullmatch(r"(\d{1,3})(gb|q|c)", part)) and "gh200" not in parts:
            return int(size[1])
    return next((gb for entry, gb in _MEMORY_GB.items() if set(entry.split()) <= set(parts)), None)


def memory_of_label(value: str | None) -> int | None:
    """Converts a memory label in MiB to the card's nominal GB.

    A card reports less than its nominal size, because ECC and the driver take a part.
    """
    if not value or not re.fullmatch(r"[0-9]{3,15}", value):
        return None
    mib = int(value)
    gib = mib / 1024 if mib < 2**24 else mib / 2**30  # Some releases of GPU Feature Discovery wrote bytes.
    return next((gb for gb in _NOMINAL_GB if gib - 0.1 <= gb <= gib * 1.1), round(gib)) or None
