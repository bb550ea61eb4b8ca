"""The command line of a script that prints sections of the manual, and may write them there."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def main(doc: str, sections: dict[str, Callable[[], str]], default: Sequence[str] = ()) -> None:
    """Print the sections that are named; or else the ``default`` ones, or all."""
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}")
    parser.add_argument("--publish", action="store_true", help="rewrite the manual's figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(sections)}")
    for name in arguments.sections or default or sections:
        print(f"\n## {name}\n", flush=True)
        print(text := sections[name](), flush=True)
        if arguments.publish:
            publish(name, text)


def publish(section: str, text: str) -> None:
    """Replace what stands between a section's two markers, in the page of the manual with them."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    (page,) = (page for page in DOCS.glob("*.md") if start in page.read_text())
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")
