"""The manual's pages, as code blocks. docs/contributing.md has the rules that they follow."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from typer.main import get_command

from malus.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>[^\n]*) -->\n+)?^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$",
    re.M | re.S,
)


@dataclass(frozen=True)
class Block:
    line: int
    """Of its first line of code."""
    language: str
    code: str
    mark: str

    def marked(self, how):
        """What follows `how:` in the comment before the block."""
        return self.mark.removeprefix(f"{how}:").strip() if self.mark.startswith(f"{how}:") else ""

    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    text = page.read_text("utf-8")
    return [
        Block(
            text.count("\n", 0, found.start("code")) + 1,
            found["language"],
            textwrap.dedent(found["code"]),
            found["mark"] or "",
        )
        for found in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def subcommand(words):
    """The command that the words after `malus` name, and the words that are left for it."""
    command, words = get_command(app), list(words)
    while hasattr(command, "commands") and words:
        options = {name: each for each in command.params for name in each.opts}
        if (word := words.pop(0)) in options:
            del words[: not options[word].is_flag]
        elif word[0].islower():  # Not `--help`, or `...` for any command.
            assert word in command.commands, f"malus has no command {word}"
            command = command.commands[word]
    return command, words
