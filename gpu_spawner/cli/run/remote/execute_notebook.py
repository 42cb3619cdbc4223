"""Executes the notebook SOURCE, prints what its cells print, and saves it as TARGET after each cell."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import find_kernel_specs
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat import read, write
from traitlets.config import Config


class PrintingClient(NotebookClient):
    def output(self, outs: Any, msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            stream = sys.stderr if content["name"] == "stderr" else sys.stdout
            print(content["text"], end="", file=stream, flush=True)
        elif msg["msg_type"] == "execute_result":
            print(content["data"].get("text/plain", ""), flush=True)
        return super().output(outs, msg, display_id, cell_index)


def main(source: str, target: str) -> None:
    notebook: Any = read(source, as_version=4)  # type: ignore[no-untyped-call]
    spec, kernels = notebook.metadata.get("kernelspec", {}), find_kernel_specs()
    kernel, is_python = spec.get("name") or "python3", spec.get("language", "python") == "python"
    if kernel not in kernels:
        # A notebook from a laptop names that laptop's environment.
        if not is_python or "python3" not in kernels:
            sys.exit(f"The server has no kernel {kernel}. It has: {', '.join(kernels)}.")
        print(f"The server has no kernel {kernel}, so the notebook runs on python3.", file=sys.stderr)
        kernel = "python3"
    for cell in notebook.cells:  # or else the cells after a failure would show an earlier run's outputs
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None

    def save(**_: object) -> None:
        write(notebook, target)  # type: ignore[no-untyped-call]

    # Over TCP, IPython's kernel prints a warning about eavesdropping. Other kernels may have nothing else.
    sockets = tempfile.TemporaryDirectory(dir="/tmp") if os.access("/tmp", os.W_OK) else None
    local = {"transport": "ipc", "ip": f"{sockets.name}/kernel"} if sockets and is_python else {}
    client = PrintingClient(
        notebook,
        config=Config(KernelManager=local),
        kernel_name=kernel,
        startup_timeout=300,
        resources={"metadata": {"path": str(Path(source).parent)}},
        on_cell_executed=save,
    )
    try:
        client.execute()
    except (CellExecutionError, DeadKernelError) as error:
        sys.exit(str(error))
    finally:
        save()


if __name__ == "__main__":
    main(*sys.argv[1:])
