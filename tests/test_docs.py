"""The manual's examples run as they are printed, its links lead somewhere, and its reference is
complete and current.
"""

import inspect
import re
import runpy
from pathlib import Path

import pytest

from scripts import reference
from torchens.core.docstrings import parse
from torchens.core.other_names import OURS

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in sorted(PAGES)
    for number, code in enumerate(re.findall(r"```py\w*\n(.*?)```", PAGES[page], re.S))
}


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.S)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_leaves_a_fitted_model(name, tmp_path, monkeypatch):
    for library in re.findall(r"^import (onnxruntime|polars)", EXAMPLES[name], re.M):
        pytest.importorskip(library)
    if "torchrun" in EXAMPLES[name]:  # As its only process, on any free port.
        launch = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for variable, value in launch.items():
            monkeypatch.setenv(variable, value)
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], names := {})
    assert any(getattr(value, "history_", None) for value in names.values())


def test_no_example_needs_pandas_which_an_install_does_not_bring():
    assert not [name for name, code in EXAMPLES.items() if re.search("pandas|as_frame", code)]


def test_the_example_of_a_cnn_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(str(ROOT / "examples" / "cnn.py"))["main"](epochs=1)
    assert model.history_["eval/error"][-1] < 0.5  # Guessing would miss 0.9.


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in links(page):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= listed


def test_the_reference_is_current():
    assert PAGES[reference.PAGE] == reference.page(), "Run python scripts/reference.py"


@pytest.mark.parametrize("cls", reference.estimators())
def test_help_describes_an_estimator_and_each_of_its_arguments_and_methods(cls):
    text, sections = parse(cls.__doc__)
    described = {name for name, entry in sections["Parameters"].items() if all(entry)}
    assert text
    assert described == set(inspect.signature(cls).parameters)
    assert not [name for name, own in reference.members(cls).items() if not inspect.getdoc(own)]


@pytest.mark.parametrize("module", reference.others())
def test_help_describes_each_argument_of_a_function(module):
    for function in reference.others()[module]:
        text, sections = parse(function.__doc__)
        named = {*re.findall(r"`(\w+)", function.__doc__), *sections["Parameters"]}
        assert text
        assert set(inspect.signature(function).parameters) <= named | set(reference.USUAL), function


def test_the_guides_explain_every_name_that_an_error_translates():
    guides = "".join(text for page, text in PAGES.items() if page.name.startswith("from-"))
    assert not [name for name in OURS if not re.search(rf"[`(]{name}[`=]", guides)]
