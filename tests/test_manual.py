"""The manual's commands are real, its links lead somewhere, and its local walk-throughs run."""

import ast
import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest

from ferry import demo
from ferry_launch import main
from ferry_launch.command import REGISTRY, read_flags
from support import gpt2, op_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language=r"\w*"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(block):
    """The words after `ferry` on each line, up to any pipe or redirection."""
    lines = re.findall(r"^(?:\$ )?ferry (.*)", block.replace("\\\n", " "), re.MULTILINE)
    split = [shlex.split(line, comments=True) for line in lines]
    return [
        list(itertools.takewhile(lambda word: not word.startswith(tuple("|<>&")), words)) for words in split
    ]


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(params=PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def page(request):
    return request.param


@pytest.fixture
def tiny_world(workdir):
    """A folder in which `117M` is the tiny model."""
    shutil.copytree(gpt2.MODEL, "models/117M")
    for name in ("corpus.txt", "input.txt"):
        shutil.copy(demo.TEXT, name)


def test_every_command_exists(page):
    main.load_commands()
    for words in (words for block in blocks(page) for words in commands(block)):
        [name] = [name for name in REGISTRY if tuple(words[: len(name)]) == name]
        read_flags(REGISTRY[name].options, [word for word in words[len(name) :] if word not in ("...", "…")])


def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.tf1
@pytest.mark.parametrize("name", ["train.md", "reproduce.md"])
def test_the_walk_through_runs(cli, tiny_world, name):
    steps = [words for block in blocks(ROOT / "docs" / name, "sh") for words in commands(block)]
    for words in steps:
        # The presets' windows of 512 are longer than the tiny model.
        cli(*words, *(["--sample_ctx=16"] if words[:3] == ["gpt2", "train", "--config"] else []))
    [run] = Path("checkpoint").iterdir()
    assert len(gpt2.losses(run)) == max(
        int(n) for words in steps for n in re.findall(r"--steps.(\d+)", " ".join(words))
    )


@pytest.mark.slow
@pytest.mark.tf1
def test_the_tutorial_runs_and_ends_in_the_model_that_it_shows(spawn):
    page = ROOT / "docs" / "tutorial.md"
    shutil.copytree(ROOT / "examples", "examples")
    for words in (words for block in blocks(page, "console") for words in commands(block)):
        process = spawn(*words)
        _, errors = process.communicate()
        assert process.returncode == 0, errors
    assert len(gpt2.losses("shapes")) == 200
    assert blocks(page, "python")[0] in Path("shapes-flax/model.py").read_text("utf-8")


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text("utf-8") == op_table.current_page(), "run tests/support/op_table.py"


def test_every_listed_message_is_in_the_source():
    """A row of messages.md starts with a message, in which `...` stands for a name or a number."""
    trees = [ast.parse(file.read_text("utf-8")) for file in ROOT.glob("*/ferry*/**/*.py")]
    nodes = (node for tree in trees for node in ast.walk(tree))
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = (ROOT / "docs" / "messages.md").read_text("utf-8")
    messages = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    assert len(messages) == len(re.findall(r"^\| (?!Message)", page, re.MULTILINE))
    parts = [part.strip() for message in messages for part in message.split("...")]
    assert [part for part in parts if part not in source] == []


def test_the_api_example_runs(tiny_world, capsys):
    example = blocks(ROOT / "docs" / "api.md", "python")[0]
    exec(example, {})
    assert re.fullmatch(r"1 \d\.\d+\n2 \d\.\d+\nOnce.*\(512, 32\)\n", capsys.readouterr().out, re.DOTALL)


def test_the_porting_guide_quotes_the_source():
    files = [*ROOT.glob("*/ferry_*/*/model.py"), ROOT / "jax_port" / "ferry_jax" / "weights.py"]
    source = {line.strip() for file in files for line in file.read_text("utf-8").splitlines()}
    _, *quotes = blocks(ROOT / "docs" / "porting.md", "python")  # the first is a user's port, which is run
    quoted = {line.strip() for line in "".join(quotes).splitlines()}
    assert quoted - source == {"..."}


@pytest.mark.tf1
def test_the_demo_ends_in_a_verdict_and_a_report(cli, tiny_world):
    said = cli("demo").stdout
    assert "The loss curves agree" in said and "PASSED" in said
    assert len(gpt2.losses("ferry-demo/jax")) == demo.LAST_STEP - demo.HANDOVER
    assert Path("ferry-demo/report/parity.html").exists()
