import json
import subprocess
import sys

import jax
import pytest
from support import ROOT

from mvjax.bench import comparison
from mvjax.bench.__main__ import main


def test_the_command_prints_a_table_and_writes_its_files(tmp_path, capsys):
    size = ["--rows", "150", "--features", "4", "--classes", "3", "--dtype", "float64"]
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    main([*size, "linear-predict", "--seconds", "0", *files])
    printed = capsys.readouterr().out
    written = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert written["data"] == {"rows": 150, "features": 4, "classes": 3, "dtype": "float64"}
    assert written["machine"]["versions"]["jax"] == jax.__version__
    assert printed.count("| linear-predict |") == len(written["results"]) >= 4
    assert all(row["difference"] == 0 for row in written["results"][1:])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("linear", "There is no job 'linear'"),
        ("--rows 100000000000", "GB of memory"),
        ("--features 10000000 --rows 100", "GB of memory"),
        ("--rows 0", "two rows"),
        ("--rows 5 --classes 6", "a row a class"),
        ("linear-fit --classes 1", "two classes or more"),
        ("--seconds nan", "seconds must be finite"),
        ("--json missing/a.json", "can be written"),
        ("--json .", "can be written"),
        ("--plot a.txt", "must end in .png"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(monkeypatch, tmp_path, capsys, line, message):
    monkeypatch.setattr(comparison, "run", pytest.fail)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["--json", "results.json", *line.split()])
    assert (message in capsys.readouterr().err, [*tmp_path.iterdir()]) == (True, [])


def test_a_chart_needs_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit):
        main(["--plot", "a.png"])
    assert "needs Matplotlib" in capsys.readouterr().err


@pytest.mark.slow
def test_the_package_is_imported_only_when_it_is_used():
    script = (
        "import sys, mvjax as mv; print({'mvjax.bench', 'sklearn'} & {*sys.modules});"
        "print(mv.bench.compare.__name__, 'matplotlib' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.split() == ["set()", "compare", "False"]
