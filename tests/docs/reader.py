"""Follows one page as a reader would, in the current folder: `python -m tests.docs.reader PAGE`."""

import json
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import yaml
import zmq

from malus.cli import app
from malus.pipeline.config import load_config
from tests.docs.pages import blocks, subcommand

PROGRAMS = {"malus": [sys.executable, "-m", "malus"], "python": [sys.executable]}


class Reader:
    def __init__(self, page):
        self._page, self._names, self._other_terminal = page, {"__name__": "page"}, ExitStack()

    def follow(self, block):
        print(f"--- {self._page.name}:{block.line}", flush=True)
        run = not block.marked("not run")
        match block.language:
            case "python":
                code = compile("\n" * (block.line - 1) + block.code, self._page, "exec")
                if run:
                    exec(code, self._names)
            case "sh":
                for words in block.commands():
                    (self._command if run else _parse)(words)
            case "yaml" if run:
                _config(block)
            case "yaml":
                yaml.safe_load(block.code)
            case "toml":
                tomllib.loads(block.code)
            case "json":
                json.loads(block.code)
            case other:
                assert other == "text", f"a block in {other!r} can't be checked"

    def _command(self, words):
        print("$", *words, flush=True)
        match words:
            case ["malus", "demo" | "run", *flags] if "--seconds" not in flags:
                self._serve(words[1:])
            case ["malus", "view", *flags]:
                # Nobody is there to close a window. Qt can start only once in a process.
                closing_flags = [] if "--snapshot" in flags else ["--snapshot", "_.png"]
                subprocess.run([*PROGRAMS["malus"], "view", *flags, *closing_flags], check=True)
                Path("_.png").unlink(missing_ok=True)
            case ["malus", *arguments]:
                if arguments[0] in ("demo", "run"):
                    self.close()
                # In this process, since importing takes longer than most commands do.
                assert not app(arguments, prog_name="malus", standalone_mode=False)
            case ["python", *arguments]:
                subprocess.run([*PROGRAMS["python"], *arguments], check=True)
            case _:
                raise AssertionError("only `malus` and `python` commands run on every system")

    def _serve(self, arguments):
        """It runs until the next pipeline starts or the page ends, and must then stop cleanly."""
        self.close()
        process = subprocess.Popen([*PROGRAMS["malus"], *arguments], stdout=subprocess.PIPE)

        @self._other_terminal.callback
        def stop():
            process.terminate()
            process.communicate(timeout=30)
            assert process.returncode == 0, f"malus {' '.join(arguments)} failed"

        assert any(line.startswith(b"serving") for line in process.stdout)

    def close(self):
        self._other_terminal.close()


def _parse(words):
    if words[0] == "malus":
        command, arguments = subcommand(words[1:])
        command.make_context("malus", arguments)
    elif words[0] == "python" and words[1].endswith(".py"):
        assert Path(words[1]).is_file(), f"there is no {words[1]}"


def _config(block):
    """Saved under the name that its first line gives, if any, for later blocks to use."""
    name, text = re.match(r"# (\S+\.yaml)\b", block.code), block.code
    if place := block.marked("part of"):
        path, *keys = place.replace(",", "").split()
        section = whole = yaml.load(Path(path).read_text("utf-8"), yaml.BaseLoader)
        for key in keys:
            section = section[key]
        _update(section, yaml.load(text, yaml.BaseLoader))
        text = yaml.safe_dump(whole)
    (path := Path(name[1] if name else "_.yaml")).write_text(text, "utf-8")
    load_config(path)


def _update(section, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(section.get(key), dict):
            _update(section[key], value)
        else:
            section[key] = value


if __name__ == "__main__":
    # Python goes on without a sitecustomize that fails, and a page would then steer a real run.
    assert zmq.Socket.connect.__module__ == "sitecustomize"
    page = Path(sys.argv[1])
    with closing(Reader(page)) as reader:
        for block in blocks(page):
            reader.follow(block)
