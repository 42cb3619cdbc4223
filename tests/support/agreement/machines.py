"""GPU nodes as vendors and clouds label them, each with what it truly has. Nothing here asks discovery."""

from dataclasses import dataclass, field

from gpu_spawner.sandbox import dra
from gpu_spawner.sandbox.objects import node, nvidia_node
from tests.support.nodes import GPU

# What users call a card: its product label, the MiB that it reports, and its nominal GB.
CARDS = {
    "a100": ("NVIDIA-A100-SXM4-40GB", 40960, 40),
    "h100": ("NVIDIA-H100-80GB-HBM3", 81559, 80),
    "l4": ("NVIDIA-L4", 23034, 24),
    "t4": ("Tesla-T4", 15360, 16),
}
SLICES = {"1g.5gb": 5, "2g.10gb": 10, "3g.20gb": 20}


@dataclass(frozen=True)
class Kind:
    card: str | None
    mode: str
    memory_gb: int | None
    resource: str = GPU
    profile: str | None = None
    product: str | None = None
    """Set for a device that comes by DRA."""

    def serves(self, request):
        """As the manual describes a request's keys."""
        return (
            request.get("model", self.card) == self.card
            and request.get("mode", self.mode) == self.mode
            and request.get("mig_profile", self.profile) == self.profile
            and request.get("min_memory_gb", 0) <= (self.memory_gb or 0)
            and (request["count"] == 1 or self.mode == "exclusive")
        )

    def claim(self, metadata, count):
        expression = f'device.attributes["gpu.nvidia.com"].productName == "{self.product}"'
        wanted = {
            "deviceClassName": self.resource,
            "count": count,
            "selectors": [{"cel": {"expression": expression}}],
        }
        return {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": metadata,
            "spec": {"devices": {"requests": [{"name": "gpu", "exactly": wanted}]}},
        }


@dataclass
class Machine:
    node: dict
    units: dict[Kind, int]
    devices: list[Kind] = field(default_factory=list)
    is_barred: bool = False
    """Unwell, or reserved for others. Such a node is kept even from a pod that tolerates everything."""

    @property
    def name(self):
        return self.node["metadata"]["name"]

    @property
    def slices(self):
        devices = [dra.device(kind.product, CARDS[kind.card][1]) for kind in self.devices]
        return [dra.resource_slice(self.name, *devices)] if devices else []


def _whole(rng, name, card):
    product, mib, gb = CARDS[card]
    count = rng.choice([1, 2, 4, 8])
    return Machine(nvidia_node(name, product, mib, count), {Kind(card, "exclusive", gb): count})


def _shared(rng, name, card):
    product, mib, gb = CARDS[card]
    manifest = nvidia_node(name, product, mib, 1, replicas := rng.choice([2, 4]))
    manifest["metadata"]["labels"]["nvidia.com/gpu.sharing-strategy"] = rng.choice(["time-slicing", "mps"])
    if rng.random() < 0.5:  # then only the other labels tell it from a whole card
        manifest["metadata"]["labels"]["nvidia.com/gpu.product"] = product
    return Machine(manifest, {Kind(card, "shared", gb): replicas})


def _partly_shared(rng, name, card):
    product, mib, gb = CARDS[card]
    labels = {"nvidia.com/gpu.replicas": "3", "nvidia.com/gpu.sharing-strategy": "time-slicing"}
    manifest = nvidia_node(name, product, mib, 2, resources={f"{GPU}.shared": 3}, labels=labels)
    return Machine(manifest, {Kind(card, "exclusive", gb): 2, Kind(card, "shared", gb, f"{GPU}.shared"): 3})


def _hami(rng, name, card):
    product, mib, gb = CARDS[card]
    manifest = nvidia_node(name, product, mib, 1, resources={GPU: 4})
    manifest["metadata"]["annotations"] = {"hami.io/node-nvidia-register": "GPU-0"}
    return Machine(manifest, {Kind(card, "shared", gb): 4})


def _mig_mixed(rng, name, card):
    product, mib, gb = CARDS["a100"]
    slices = {profile: rng.randint(1, 3) for profile in rng.sample(list(SLICES), 2)}
    units = {Kind("a100", "mig", SLICES[p], f"nvidia.com/mig-{p}", p): n for p, n in slices.items()}
    units |= {Kind("a100", "exclusive", gb): 1} if rng.random() < 0.5 else {}
    resources = {kind.resource: count for kind, count in units.items()}
    return Machine(nvidia_node(name, product, mib, slices=slices, resources=resources), units)


def _mig_single(rng, name, card):
    profile, count = rng.choice(list(SLICES)), rng.randint(2, 3)
    manifest = nvidia_node(name, f"{CARDS['a100'][0]}-MIG-{profile}", SLICES[profile] * 1000, count)
    return Machine(manifest, {Kind("a100", "mig", SLICES[profile], profile=profile): count})


def _gke(rng, name, card):
    accelerator = {"h100": "nvidia-h100-80gb", "l4": "nvidia-l4"}.get(card, f"nvidia-tesla-{card}")
    labels, mode = {"cloud.google.com/gke-accelerator": accelerator}, rng.choice(["exclusive", "shared"])
    labels |= {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"} if mode == "shared" else {}
    return Machine(node(name, {GPU: 2}, labels), {Kind(card, mode, CARDS[card][2]): 2})


def _amd(rng, name, card):
    labels = {"amd.com/gpu.product-name": "AMD_Instinct_MI210", "amd.com/gpu.vram": "64G"}
    kind = Kind("mi210", "exclusive", 64, "amd.com/gpu")
    return Machine(node(name, {kind.resource: 2}, labels), {kind: 2})


def _unlabelled(rng, name, card):
    return Machine(node(name, {GPU: 2}), {Kind(None, "exclusive", None): 2})


def _dra(rng, name, card):
    devices = [
        Kind(each, "exclusive", CARDS[each][2], "gpu.nvidia.com", product=CARDS[each][0].replace("-", " "))
        for each in [card] * rng.randint(1, 3) + rng.sample(list(CARDS), 1)
    ]
    return Machine(node(name), {kind: devices.count(kind) for kind in devices}, devices)


_WEIGHTS = {
    _whole: 8, _shared: 3, _partly_shared: 1, _hami: 1, _mig_mixed: 2, _mig_single: 1, _gke: 2, _amd: 1,
    _unlabelled: 1, _dra: 2,
}  # fmt: skip


def some_machine(rng, name, cards):
    (build,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    return build(rng, name, rng.choice(cards))
