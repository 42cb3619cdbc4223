import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.mark.parametrize("name", ["pytorch", "tensorflow"])
def test_without_a_gpu_a_notebook_says_so_and_learns_on_the_cpu(name, tmp_path):
    notebook = nbclient.execute(nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4), cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)

    assert "<strong>Failed: " in outputs[0].data["text/html"]
    assert "NO GPU" in printed
    assert printed.endswith("Trained on the CPU, not on a GPU.\n")
    first, *_, last = map(int, re.findall(r"(\d+)% right", printed))
    assert first < 70 < 90 < last, printed
