"""Measure classifiers and distances on nearly singular data, beside scikit-learn.

    python -m benchmarks.rank [--publish] [embeddings]

``embeddings`` measures real sentence embeddings in place of the synthetic families. It needs
onnxruntime, tokenizers<1 and huggingface_hub, and downloads a model of 90 MB.
"""

import ast
import importlib
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import covariance, discriminant_analysis, metrics

from benchmarks import sections
from mvjax import estimators
from mvjax.bench.text import small, table
from tests import awkward

MODEL = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "idlelib", "importlib", "logging", "tkinter", "unittest")
CLASSIFIERS = (
    estimators.LinearDiscriminantAnalysis,
    discriminant_analysis.LinearDiscriminantAnalysis,
)
COVARIANCES = (estimators.EmpiricalCovariance, covariance.EmpiricalCovariance)
PRECISIONS = (np.float32, np.float64)


def families() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each family's name, rows and labels. The first half of the rows is for fitting."""
    for name, draw in awkward.FAMILIES.items():
        yield name, *draw(0)
    yield "smooth", *awkward.smooth()
    yield "decaying, d just under n", *awkward.rotated(np.geomspace(1, 1e-4, 24), 72)
    yield "decaying, d over n", *awkward.rotated(np.geomspace(1, 1e-4, 60), 72)
    yield "decaying, wide", *wide()


def wide() -> tuple[np.ndarray, np.ndarray]:
    """768 columns whose variances fall by 1e8 along random axes."""
    return awkward.rotated(np.geomspace(1, 1e-8, 768), 12_000)


def cell(measure: Callable[[Any], str], contenders: tuple[Any, ...]) -> str:
    """What ``measure`` gives for each contender, marked if it warned."""
    results = []
    for contender in contenders:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                results.append(measure(contender) + "†" * bool(caught))
            except (ValueError, np.linalg.LinAlgError):
                results.append("raises")
    return " / ".join(results)


def classification(X: np.ndarray, y: np.ndarray, n: int) -> list[list[str]]:
    """For each precision, the linear discriminant's results on the rows after the first n."""
    with warnings.catch_warnings(action="ignore"):
        labels = [make().fit(X[:n], y[:n]).predict(X[n:]) for make in CLASSIFIERS]
    in_float64 = dict(zip(CLASSIFIERS, labels, strict=True))

    def row(dtype: Any) -> list[str]:
        rows, fitted = X.astype(dtype), {}

        def accuracy(make: Any) -> str:
            fitted[make] = make().fit(rows[:n], y[:n])
            return f"{fitted[make].score(rows[n:], y[n:]):.3f}"

        def agreement(make: Any) -> str:
            if make not in fitted:
                return "raises"
            return f"{np.mean(fitted[make].predict(rows[n:]) == in_float64[make]):.2%}"

        scores, ours = cell(accuracy, CLASSIFIERS), fitted.get(CLASSIFIERS[0])
        rank = "" if ours is None else str(int(ours.model_.rank))
        return [rank, scores, cell(agreement, CLASSIFIERS) if dtype is np.float32 else ""]

    return [row(dtype) for dtype in PRECISIONS]


def distance_error(X: np.ndarray, n: int, dtype: Any) -> str:
    """The median relative error of later rows' squared distances, against an SVD in float64."""
    mean = X[:n].mean(0)
    expected = np.square((X[n:] - mean) @ awkward.whitener(X[:n] - mean, scale=1.0)).sum(1)

    def error(make: Any) -> str:
        distances = make().fit(X[:n].astype(dtype)).mahalanobis(X[n:].astype(dtype))
        return small(np.median(np.abs(np.asarray(distances) / expected - 1)))

    return cell(error, COVARIANCES)


def comparison(name: str, X: np.ndarray, y: np.ndarray, n: int) -> list[list[str]]:
    """A row of the table for each precision."""
    names = {np.float32: f"{name}, {n:,} × {X.shape[1]}", np.float64: "in float64"}
    return [
        [names[dtype], *results, distance_error(X, n, dtype)]
        for dtype, results in zip(PRECISIONS, classification(X, y, n), strict=True)
    ]


def comparisons(rows: list[list[str]]) -> str:
    header = ["float32 data", "rank", "accuracy", "labels as in float64", "distances"]
    return table(header, rows)


def outliers() -> str:
    """How well distances find rows that stray only along the smallest axes."""
    X, _ = wide()
    n, rng = len(X) // 2, np.random.default_rng(1)
    _, values, axes = np.linalg.svd(X[:n] - X[:n].mean(0), full_matrices=False)
    strays = np.arange(n) % 2 == 1
    steps = rng.standard_normal((n, 150)) * values[-150:] / np.sqrt(n) @ axes[-150:]
    new = X[n:] + strays[:, None] * steps

    def areas(dtype: Any) -> str:
        def area(make: Any) -> str:
            distances = make().fit(X[:n].astype(dtype)).mahalanobis(new.astype(dtype))
            return f"{metrics.roc_auc_score(strays, distances):.3f}"

        return cell(area, COVARIANCES)

    return (
        "On the wide data, with outliers that have twice the variance along the 150 smallest axes, "
        f"the distances' AUC is {areas(np.float32)} in float32 and {areas(np.float64)} in float64."
    )


def sentences(each: int = 300) -> tuple[list[str], np.ndarray]:
    """First lines of the standard library's docstrings, shuffled, labelled by package."""
    rng, labelled = np.random.default_rng(0), {}
    documented = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
    for label, package in enumerate(PACKAGES):
        docstrings = [
            ast.get_docstring(node)
            for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py")
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, documented)
        ]
        lines = sorted({text.splitlines()[0] for text in docstrings if text})
        labelled |= dict.fromkeys(rng.permutation(lines)[:each].tolist(), label)
    texts = rng.permutation(sorted(labelled)).tolist()
    return texts, np.array([labelled[text] for text in texts])


def embed(texts: list[str]) -> np.ndarray:
    """Mean-pooled embeddings of unit length, in float32."""
    hub, onnx, tokenizers = map(
        importlib.import_module, ("huggingface_hub", "onnxruntime", "tokenizers")
    )
    tokenizer = tokenizers.Tokenizer.from_file(hub.hf_hub_download(MODEL, "tokenizer.json"))
    network = onnx.InferenceSession(hub.hf_hub_download(MODEL, "onnx/model.onnx"))

    def one(text: str) -> np.ndarray:
        tokens = tokenizer.encode(text)
        ids = np.array([tokens.ids[: sum(tokens.attention_mask)]], np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return network.run(None, inputs)[0][0].mean(0)

    X = np.array([one(text) for text in texts])
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def embeddings() -> str:
    texts, y = sentences()
    X, n = embed(texts).astype(float), 3 * len(texts) // 4
    deviations = ", ".join(map(small, np.sort(X[:n].std(0))[:4]))
    return (
        f"{len(texts):,} sentences in {len(set(y))} classes. The four smallest columns have "
        f"deviations of {deviations}.\n\n{comparisons(comparison('MiniLM', X, y, n))}"
    )


def synthetic() -> str:
    rows = [row for name, X, y in families() for row in comparison(name, X, y, len(X) // 2)]
    return f"{comparisons(rows)}\n\n{outliers()}"


if __name__ == "__main__":
    sections.main(__doc__, {"rank": synthetic, "embeddings": embeddings}, default=["rank"])
