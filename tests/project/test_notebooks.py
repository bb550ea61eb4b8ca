"""The notebooks run, and read well as committed."""

import os

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from support import ROOT

NAMES = ["1-tour", "2-differentiable", "3-large-batches"]


def path_of(name):
    return ROOT / "notebooks" / f"{name}.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def complaints(notebook):
    return [o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"]


def test_every_notebook_is_listed():
    assert sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_committed_notebook_ran_in_order_with_pictures_and_no_errors(name):
    notebook = nbformat.read(path_of(name), 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert pictures(notebook) > 0
    assert not complaints(notebook)
    assert path_of(name).stat().st_size < 700_000


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_notebook_runs_at_a_small_size(name, tmp_path):
    notebook = nbformat.read(path_of(name), 4)
    committed = pictures(notebook)
    env = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    env |= {
        "MVJAX_SMALL": "1",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")])),
        "IPYTHONDIR": str(tmp_path),
    }
    # With no folders to search, the only kernel is this interpreter's own.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, km=manager, timeout=300)
    client.execute(env=env, cwd=tmp_path, cleanup_kc=True)

    assert pictures(notebook) == committed
    assert not complaints(notebook)
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert "nan" not in printed.replace("%", " ").split()
