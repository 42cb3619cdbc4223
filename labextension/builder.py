"""Builds the panel: for hatch-jupyter-builder during an install, and for scripts/panel."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
_HERE = ROOT / "labextension"
_MANIFESTS = (ROOT / "package.json", ROOT / "package-lock.json")
# An sdist carries this beside the built panel, so installing one needs no Node.
_BUILT_FROM = _HERE / "build/sources.sha256"
_CONDA_NODE = "nodejs 22.*"


def build(*_hatch_arguments: str) -> None:
    """Does nothing if the built panel comes from these very sources."""
    sources = [path for folder in ("src", "style", "schema") for path in sorted((_HERE / folder).iterdir())]
    wanted = _digest([*_MANIFESTS, _HERE / "rspack.config.js", *sources])
    with _locked(_HERE):
        if _BUILT_FROM.exists() and _BUILT_FROM.read_text() == wanted:
            return
        from jupyter_builder.federated_extensions import build_labextension

        _BUILT_FROM.unlink(missing_ok=True)
        _install_packages(for_lint=False)
        build_labextension(ROOT)
        _BUILT_FROM.write_text(wanted)


def lint() -> None:
    with _locked(_HERE):
        _install_packages(for_lint=True)
    subprocess.run(["npm", "run", "--silent", "lint"], cwd=ROOT, check=True)


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in paths)).hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _install_packages(for_lint: bool) -> None:
    if not _has_node():
        os.environ["PATH"] = f"{_install_node()}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    for_build, everything = (
        ROOT / f"node_modules/.{kind}-{_digest(_MANIFESTS)}" for kind in ("build", "all")
    )
    stamp = everything if for_lint else for_build
    if not (stamp.exists() or everything.exists()):
        scope = "--include=dev" if for_lint else "--omit=dev"
        subprocess.run(
            ["npm", "ci", scope, "--prefer-offline", "--no-audit", "--no-fund"], cwd=ROOT, check=True
        )
        stamp.touch()


def _has_node() -> bool:
    """Whether PATH has npm, and a Node that Rspack accepts."""
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    answer = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
    version = tuple(int(part) for part in answer.lstrip("v").split(".")[:2] if part.isdigit())
    return (20, 19) <= version < (21,) or version >= (22, 12)


def _install_node() -> Path:
    """Installs Node from conda-forge, once per machine, and returns the folder of its programs."""
    import rattler

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [_CONDA_NODE], virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-spawner/node-22")
    prefix.mkdir(parents=True, exist_ok=True)
    with _locked(prefix):
        if not (prefix / "complete").exists():
            print("Installing Node from conda-forge, to build the GPU panel ...", file=sys.stderr)
            try:
                asyncio.run(install())
            except Exception as error:  # rattler's errors share no base class
                sys.exit(f"Cannot install Node from conda-forge: {error}\nPut Node 22 and npm on PATH.")
            (prefix / "complete").touch()
    return prefix / "bin"


if __name__ == "__main__":
    try:
        {"build": build, "lint": lint}[sys.argv[1]]()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
