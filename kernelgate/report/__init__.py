"""Saved runs as documents: an HTML page, and a Markdown page of benchmarks with a chart."""

from typing import Any

GENERATOR = "kernelgate-report"
"""In every document, where it tells ours from a file that must not be overwritten."""
VERSION = 1


def render(template: str, **values: Any) -> str:
    """Fills one of this folder's templates. Every value is escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(generator=f"{GENERATOR} {VERSION}", **values)
