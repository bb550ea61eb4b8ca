import re
import runpy

import matplotlib
import pytest
from support import ROOT

from mvjax._src.core import records

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(records, "RECORDS", dict(records.RECORDS))  # one example declares a record
    names = {"__name__": "__main__"}
    exec("\n".join(EXAMPLES[page]), names)
    assert all(
        not value.status.any() for value in names.values() if isinstance(value, records.Record)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current():
    page = runpy.run_path(ROOT / "docs" / "reference.py")["page"]
    assert "\n\n".join(page()) + "\n" == (ROOT / "docs" / "reference.md").read_text(), (
        "make reference"
    )
