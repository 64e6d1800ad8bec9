"""Runs the examples of the README and of every page, with shorter runs, and follows their links."""

import functools
import re
import runpy
import shlex
import threading
from pathlib import Path

import pytest
import yaml
from contract_helpers import SMALL
from docs_helpers import write_files
from helpers import ROOT

from trl_unlearn.api import training
from trl_unlearn.api.sweeping import command as sweeping
from trl_unlearn.api.sweeping import executors
from trl_unlearn.api.sweeping.tasks import attempt
from trl_unlearn.configs.loading import load_config

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LOOP = re.compile(r"^for (\w+) in (.*?); do\n(.*?)^done$", re.MULTILINE | re.DOTALL)
NOT_OURS = {"make", "pip", "ray", "tensorboard", "torchrun"}
NOT_CODE = {"", "csv", "json", "text"}
# The most that an example gets of what it asks for, by key and by option.
LARGEST = {
    "steps": 400,
    "transfer.pretrain": 24,
    "transfer.adapt": 24,
    "data.generate.pairs": 60,
    "data.generate.users": 12,
    "--steps": 160,
    "--episodes": 2,
    "--trials": 40,
}
MOST_SEEDS = 2

anchor = runpy.run_path(str(ROOT / "docs" / "generate.py"))["anchor"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """Each one's language, its code, and its line."""
    text = page.read_text(encoding="utf-8")
    return [
        (found[1], found[2], text.count("\n", 0, found.start(2)))
        for found in FENCE.finditer(text)
        if found[1] not in NOT_CODE
    ]


def shell_lines(code):
    def unrolled(loop):
        name, values, body = loop.groups()
        return "".join(body.replace(f"${name}", each) for each in values.split())

    return LOOP.sub(unrolled, code).replace("\\\n", " ").splitlines()


def shrunk(tiny_model, source, *overrides):
    """In place of `load_config`. A run's own config is small already."""
    written = load_config(source, *overrides)
    if isinstance(source, str | Path) and Path(source).name == "config.yaml":
        return written
    name = source if isinstance(source, str) and source in SMALL else written.method
    small = SMALL.get(name) or next(SMALL[n] for n in SMALL if load_config(n).method == name)
    limits = LARGEST | {"steps": small.get("steps", LARGEST["steps"])}
    asked = load_config(source, small, *overrides)
    less = {key: most for key, most in limits.items() if (value(asked, key) or 0) > most}
    if asked.seeds:
        less["seeds"] = asked.seeds[:MOST_SEEDS]
    if value(asked, "reward.backbone"):
        less["reward.backbone"] = str(tiny_model("gpt2" if asked.method == "dpo" else "bert"))
    return load_config(source, small, *overrides, less)


def value(config, key):
    return functools.reduce(lambda part, name: getattr(part, name, None), key.split("."), config)


@pytest.fixture
def reader(command, tmp_path, monkeypatch, tiny_model, brief_tuning):
    """A folder with the files that examples name, in which runs are short. Runs a line of shell."""
    write_files(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for module in (training, sweeping):
        monkeypatch.setattr(module, "load_config", functools.partial(shrunk, tiny_model))
    one_at_a_time = threading.Lock()

    def in_this_process(_executor, task, _threads, _needs_gpu):
        with one_at_a_time:
            return attempt(task, [])

    monkeypatch.setattr(executors.LocalExecutor, "do", in_this_process)

    def run(line):
        words = shlex.split(line, comments=True)
        if not words or words[0] in NOT_OURS or "--address" in words:
            return
        assert words[0] == "trl-unlearn", f"neither ours nor in NOT_OURS: {line}"
        words, saved_as = (words[:-2], words[-1]) if words[-2] == ">" else (words, None)
        for at, word in enumerate(words):
            if word.startswith("--") and word in LARGEST:
                words[at + 1] = str(min(int(words[at + 1]), LARGEST[word]))
        status, printed, complaint = command(*words[1:])
        assert status == 0, f"{line}\n{complaint}"
        if saved_as:
            Path(saved_as).write_text(printed, encoding="utf-8")

    return run


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=name_of)
def test_the_examples_run(page, reader):
    names = {"__name__": "__main__"}
    for language, code, line in blocks(page):
        assert language in ("python", "sh", "yaml")
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)  # noqa: S102
        elif language == "yaml":
            load_config(yaml.safe_load(code))
        else:
            for each in shell_lines(code):
                reader(each)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    return set(map(anchor, re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    def resolves(link):
        path, _, heading = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not heading or heading in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []
