"""The excerpts that need a cluster come from scripts that other tests run on one."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
EXCERPT = re.compile(r"\]\((\S+\.py)\)[^\n]*\n\n```py\n(.*?)```", re.S)


def test_each_excerpt_is_in_its_script():
    page = (DOCS / "many-machines.md").read_text()
    excerpts = EXCERPT.findall(page)
    assert len(excerpts) == page.count("```py\n") > 0
    for script, excerpt in excerpts:
        assert excerpt in re.sub(r"(?m)^ +", "", (DOCS / script).read_text())
