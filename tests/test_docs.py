import re

import pytest

import litert_lm as lm
from tests.support.manual import ROOT, readers_folder  # noqa: F401

PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if PYTHON_BLOCK.search(text)))
def test_a_pages_python_runs_from_top_to_bottom(page):
    scope = {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(PAGES[page]):
        lines_before = "\n" * PAGES[page].count("\n", 0, block.start(1))  # so that a traceback names the page's line
        exec(compile(lines_before + block[1], str(ROOT / page), "exec"), scope)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", PYTHON_BLOCK.sub("", PAGES[page]))
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_the_reference_names_everything_public():
    assert [name for name in lm.__all__ if not re.search(rf"`{name}\b", PAGES["docs/api.md"])] == []
