"""The examples in README.md and docs/*.md run, their links lead somewhere, and api.md is complete.

A page's ```python blocks run in order as one script, so a later block may use an earlier one's names.
The script runs in a process of its own, in an empty temporary folder, with no servers: use
`Queuety(database_url="sqlite:///flows.db")` and `run_until_idle()`, and show results with `assert`.

A block that cannot run there is only compiled. Say why on the line before it:

    <!-- not run: needs a worker -->
    ```python

Set-up that a reader must not copy goes on that line too: `<!-- in the test only: x = 1 -->`.
New pages are found by themselves. Line numbers in a traceback are those of the page.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import queuety_celery
from queuety_celery.testing import Sandbox

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?:(?P<not_run><!-- not run: .+? -->\n+)|<!-- in the test only: (?P<set_up>.+?) -->\n)?"
    r"```python\n(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)[^)]*\)")
API = (ROOT / "docs/api.md").read_text()


def name_of(page):
    return str(page.relative_to(ROOT))


def run_examples(page, folder):
    text = page.read_text()
    script = ""
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code"))
        compile("\n" * line + block["code"], page, "exec")
        if not block["not_run"]:
            script += block["set_up"] or ""
            script += "\n" * (line - script.count("\n")) + block["code"]
    (folder / "example.py").write_text(script)
    command = [sys.executable, "example.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of)
def test_the_examples_run(page, tmp_path):
    assert len(BLOCK.findall(page.read_text())) == page.read_text().count("```python"), "Unindent the block"
    done = run_examples(page, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_wrong_example_fails_at_its_line_in_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n"
        "<!-- not run: it would hide the mistake -->\n```python\nx = 2\n```\n"
        "```python\nassert x == 2\n```\n"
    )
    assert 'example.py", line 9' in run_examples(page, tmp_path).stderr


def test_links_lead_to_files():
    links = [page.parent / target for page in PAGES for target in LOCAL_LINK.findall(page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_readme_lists_every_page():
    listed = LOCAL_LINK.findall((ROOT / "README.md").read_text())
    assert [name_of(page) for page in PAGES[1:] if name_of(page) not in listed] == []


def missing_from(text, names):
    return [name for name in names if not re.search(rf"`(Queuety\.)?{name}[`(]", text)]


def test_the_api_reference_has_every_exported_name():
    assert missing_from(API, queuety_celery.__all__) == []


@pytest.mark.parametrize(
    ("heading", "owner"),
    [
        ("Queuety", queuety_celery.Queuety),
        ("WorkflowBuilder", queuety_celery.WorkflowBuilder),
        ("StepContext", queuety_celery.StepContext),
        ("queuety_test", Sandbox),
    ],
)
def test_the_api_reference_has_every_public_method(heading, owner):
    section = API.split(f"\n## `{heading}`\n")[1].split("\n## ")[0]
    public = [name for name in dir(owner) if not name.startswith("_")]
    assert public
    assert missing_from(section, public) == []
