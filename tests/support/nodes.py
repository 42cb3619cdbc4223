"""The nodes that most tests use."""

from gpu_spawner.sandbox.objects import nvidia_node

GPU = "nvidia.com/gpu"


def a100(name="a100", cards=4, **options):
    return nvidia_node(name, "NVIDIA-A100-SXM4-40GB", 40960, cards, **options)


def v100(name="v100", cards=2, **options):
    return nvidia_node(name, "Tesla-V100-SXM2-16GB", 16384, cards, **options)


def t4(name="t4", cards=1, **options):
    return nvidia_node(name, "Tesla-T4", 15360, cards, **options)


def priority_class(name, value, **fields):
    metadata = {"name": name}
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": metadata,
        "value": value,
        **fields,
    }
