import re

import pytest

from malus.optics.outputs import COLOUR, MUELLER
from malus.pipeline.config import Config
from tests.docs.pages import PAGES, ROOT, prose, subcommand

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, part) for path, part in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_output_is_documented():
    page = (ROOT / "docs" / "outputs.md").read_text("utf-8")
    assert [name for name in COLOUR | MUELLER if f"`{name}`" not in page] == []


def test_every_key_of_a_config_is_documented():
    manual, schema = "".join(map(prose, PAGES)), Config.model_json_schema()
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
    assert [key for key in keys if not re.search(rf"`[\w.]*{key}\b", manual)] == []


def test_the_readme_links_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert {*others} <= {path for path, _ in links(readme)}


@each_page
def test_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, part) for path, part in links(page) if part and part not in anchors(path)] == []


@each_page
def test_commands_in_the_prose_have_the_flags_that_it_names(page):
    for text in re.findall(r"`malus\s([^`]+)`", prose(page)):
        command, words = subcommand(text.split())
        flags = {"--help", *(name for each in command.params for name in each.opts)}
        assert {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))} <= flags, text
