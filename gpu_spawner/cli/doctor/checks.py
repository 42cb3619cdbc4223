"""Runs every check of `gpu-spawner doctor` on what was read from a cluster."""

from gpu_spawner.cli.doctor import access, devices, dra, placement, settings, stranded
from gpu_spawner.cli.doctor.findings import Check, Finding, merged
from gpu_spawner.cli.doctor.survey import Survey, Unread

CHECKS: dict[str, Check] = {
    "permissions": access.permissions,
    "no-gpu": devices.no_gpu,
    "labels": devices.labels,
    "mig": devices.mig,
    "sharing-label": devices.sharing_label,
    "dra-devices": dra.devices,
    "dra-scheduler": dra.scheduler,
    "hidden-nodes": placement.hidden_nodes,
    "untainted-nodes": placement.untainted_nodes,
    "gpu-tolerations": placement.gpu_tolerations,
    "cpu-nodes": placement.cpu_nodes,
    "stranded-gpus": stranded.stranded_gpus,
    "runtime-class": settings.runtime_class,
    "configuration": settings.unmatched,
}


def examine(survey: Survey) -> dict[str, list[Finding]]:
    """Returns the findings of each check. A check with no findings has passed."""
    results = {name: _run(check, survey) for name, check in CHECKS.items()}
    # If ResourceSlices could not be read, a DRA check with no findings is left out instead of passing.
    if isinstance(survey.dra_nodes, Unread):
        return {name: found for name, found in results.items() if found or not name.startswith("dra-")}
    return results


def _run(check: Check, survey: Survey) -> list[Finding]:
    found: list[Finding] = []
    try:
        found.extend(check(survey))
    except Unread as unread:
        found.append(Finding("not_checked", str(unread), unread.fix))
    return merged(found)
