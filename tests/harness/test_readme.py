"""What the README shows works as it stands."""

import re
import tomllib

import pytest

from .running import ROOT

README = (ROOT / "README.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_the_example_passes_and_fails_a_wrong_kernel():
    names = {}
    exec(block("python"), names)
    with pytest.raises(AssertionError, match="out"):
        names["assert_correct"](lambda *args: names["kernel"](*args, scale=0.13), names["reference"], names["args"])


def test_the_row_is_the_tables():
    table = tomllib.loads((ROOT / "tolerances.toml").read_text())
    assert tomllib.loads(block("toml")) == {"attention": {"bfloat16": table["attention"]["bfloat16"]}}


def test_every_page_of_the_manual_is_listed():
    assert set(re.findall(r"\(docs/(.*?\.md)", README)) == {page.name for page in (ROOT / "docs").glob("*.md")}
