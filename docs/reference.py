"""Print reference.md from the docstrings. ``make reference`` runs it."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import mvjax as mv
from mvjax._src.core.records import public_fields

LISTS = {"Args:": "Arguments:", "Attributes:": "Attributes:", "Raises:": "Raises:"}


def prose(item: Any) -> str:
    """A docstring as Markdown."""
    text = re.sub(r":\w+:`(.*?)`", r"`\1`", inspect.cleandoc(item.__doc__ or "")).replace("``", "`")
    return "\n\n".join(map(markdown, text.split("\n\n")))


def markdown(paragraph: str) -> str:
    """One paragraph of a docstring: an example, a headed section, or plain text."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    heading, _, body = paragraph.partition("\n")
    if heading in LISTS:
        entries = re.sub(r"\n {8,}", " ", body)
        bullets = re.sub(r"^ {4}(.+?): ", r"- `\1`: ", entries, flags=re.MULTILINE)
        return f"**{LISTS[heading]}**\n\n{bullets}"
    if heading in ("Returns:", "Yields:"):
        return f"**{heading}** {' '.join(body.split())}"
    return paragraph


def call(name: str, item: Any) -> str:
    """How ``item`` is called, without annotations; for a record, its fields."""
    if dataclasses.is_dataclass(item):
        derived = [name for name, member in vars(item).items() if isinstance(member, property)]
        fields = public_fields(item) + derived
        return f"{name}: {', '.join(fields)}"
    if item is mv.Status:
        return f"{name}: {', '.join(item.__members__)}"
    given = inspect.signature(item).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def methods(cls: type) -> Iterator[str]:
    """The public methods that mvjax gives a class."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name[0] != "_" and method.__module__.startswith("mvjax") and method.__doc__:
            first, _, rest = prose(method).partition("\n")
            yield f"- `.{call(name, method)}`: {first}\n{textwrap.indent(rest, '  ')}".rstrip()


def page() -> Iterator[str]:
    yield "# Reference"
    yield (
        "Generated from the docstrings by `make reference`. In the examples, `X` and `y` are the "
        "iris data. Axes are `n` rows, `d` features, `k` classes, `r` components and `t` targets."
    )
    members = [getattr(mv, name) for name in mv.__all__]
    for module in mv, *filter(inspect.ismodule, members), mv.estimators, mv.plot, mv.bench:
        yield from (f"## {module.__name__}", prose(module))
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                yield from (f"### {name}", f"`{call(name, item)}`", prose(item))
                if inspect.isclass(item) and (listed := "\n".join(methods(item))):
                    yield listed


if __name__ == "__main__":
    print("\n\n".join(page()))
