"""The manual's code runs as written, and every public name shows how it is used."""

import doctest
import inspect
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import symdescent as sd
from symdescent.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:python3? -m )?symdescent (.*)$", re.MULTILINE)


def get_page_name(page):
    return page.name


def extract_steps(page):
    """In order: Python code, which keeps its line numbers, and the arguments of each command."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        code = textwrap.dedent(block[3])
        if block[2] == "python":
            yield compile("\n" * text.count("\n", 0, block.start(3)) + code, str(page), "exec")
        elif block[2] in ("sh", "bash", "shell", "console"):
            for line in COMMAND.findall(code.replace("\\\n", " ")):
                yield shlex.split(re.split(r" [|>] ", line)[0], comments=True)


def run_command(arguments):
    try:
        return main(arguments)
    except SystemExit as exit_request:  # after --help
        return exit_request.code


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("page", [page for page in PAGES if any(extract_steps(page))], ids=get_page_name)
def test_page_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    namespace = {"__name__": "__main__"}
    for step in extract_steps(page):
        if isinstance(step, list):
            assert run_command(step) == 0, step
        else:
            exec(step, namespace)
    plt.close("all")


def test_python_and_shell_blocks_are_extracted(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n```\nx\n```\n```sh\nls\nsymdescent root \\\n 'x = 1' > out\n```\n"
    )
    code, command = extract_steps(page)
    assert (code.co_names, command) == (("x",), ["root", "x = 1"])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=get_page_name)
def test_link_targets_exist(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", sd.__all__)
def test_public_name_has_docstring_with_example(name):
    """The examples themselves run as doctests."""
    docstring = inspect.cleandoc(getattr(sd, name).__doc__ or "")
    assert docstring and not docstring.startswith(">>>")
    assert doctest.DocTestParser().get_examples(docstring)


@pytest.mark.parametrize("name", sd.__all__)
def test_public_signatures_can_be_inspected(name):
    """Notebook help evaluates annotations, so a name imported only under TYPE_CHECKING raises NameError."""
    public_object = getattr(sd, name)
    members = [public_object, *vars(public_object).values()]
    for function in filter(inspect.isfunction, members):
        assert isinstance(inspect.signature(function), inspect.Signature)
