"""How GPUs are named in a sentence."""

from collections.abc import Iterable, Mapping

from gpu_spawner.core.discovery import Gpu
from gpu_spawner.core.request import Request

_MOST_LISTED = 12


def listing(items: Iterable[str], last: str = "and") -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > _MOST_LISTED:
        unique[_MOST_LISTED:] = [f"{len(unique) - _MOST_LISTED} more"]
    return f"{', '.join(unique[:-1])} {last} {unique[-1]}" if len(unique) > 1 else "".join(unique)


def kind_name(gpu: Gpu) -> str:
    """`T4`, `shared T4`, `A100-40GB slice 1g.5gb`."""
    if gpu.mig_profile:
        return f"{gpu.model} slice {gpu.mig_profile}"
    return f"shared {gpu.model}" if gpu.sharing else gpu.model


def subject(request: Request, gpus: Iterable[Gpu]) -> str:
    """The GPUs that a request could have meant, to stand before the word "GPU"."""
    kinds = list(gpus)
    if not request.model and len({gpu.model for gpu in kinds}) > 1:
        return "suitable"
    if len({kind_name(gpu) for gpu in kinds}) == 1:
        return kind_name(kinds[0])
    models = listing((gpu.model for gpu in kinds), "or")
    prefix = {"exclusive": "", "shared": "shared ", "mig": "MIG "}
    modes = {gpu.mode for gpu in kinds}
    return f"{prefix[modes.pop()]}{models}" if len(modes) == 1 else models


def free_instead(free: Mapping[Gpu, int], known: bool) -> str:
    if not known:
        return f"You can ask for: {listing(map(kind_name, free), 'or')}." if free else ""
    totals: dict[str, int] = {}
    # Whole cards first, so that a long list of slices cannot crowd out a model.
    for gpu in sorted(free, key=lambda gpu: gpu.mode == "mig"):
        totals[kind_name(gpu)] = totals.get(kind_name(gpu), 0) + free[gpu]
    if not totals:
        return "No other GPU is free now; you can start without one."
    return f"Free now: {listing(f'{count} {name}' for name, count in totals.items())}."
