"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {r"^\s*(import|from) (torch|jax)\b": pytest.mark.frameworks, r"\bmodels\.load\(": pytest.mark.models}


def _cases():
    for page in PAGES:
        code = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
        marks = [mark for pattern, mark in NEEDS.items() if re.search(pattern, code, re.MULTILINE)]
        if code:
            yield pytest.param(code, id=page.name, marks=marks)


@pytest.mark.parametrize("code", list(_cases()))
def test_examples_run(code, tmp_path):
    (tmp_path / "example.py").write_text(code, "utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
