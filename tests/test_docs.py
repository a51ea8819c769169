"""The snippets of the README and the tutorial print what the pages show, and relative links resolve."""

import re
import shlex
import sys

import pytest

import shardfx
from shardfx import cli
from tests.support.scripts import ROOT, TORCHRUN, losses, run_command

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/getting-started.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LAUNCH = ["--standalone", "--nproc-per-node", "2"]

# Starting ranks takes most of the time, so one job runs all scripts, and then the README's port from DDP.
JOB = """
import runpy, sys, torch, shardfx

scripts = []
for sys.argv in {commands!r}:
    scripts.append(runpy.run_path(sys.argv[0], run_name="__main__"))

rank, spec = torch.distributed.get_rank(), scripts[0]["spec"]
model = torch.nn.Linear(1, 1)
{port}
model(torch.full((rank + 1, 1), 2.0)).sum().backward()
assert model.full_grads()["weight"].item() == (2 + 4) / 2, "DDP averages the ranks' gradients"
"""


def blocks(page, language):
    return [text for name, text in FENCE.findall(page.read_text()) if name == language]


def shown_runs(program):
    """Return the arguments and the shown output of each command that starts `program`."""
    runs = [text.partition("\n") for page in (README, TUTORIAL) for text in blocks(page, "console")]
    commands = [(shlex.split(line.removeprefix("$ ")), output) for line, _, output in runs]
    assert {command[0] for command, _ in commands} == {"python", "shardfx", "torchrun"}
    return [(command[1:], output) for command, output in commands if command[0] == program]


def assert_same_losses(output, shown):
    assert losses(shown)
    assert losses(output) == pytest.approx(losses(shown), abs=1.5e-4)  # the last digit may round either way


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with each snippet saved under the name in its first line."""
    for page in (README, TUTORIAL):
        for language, text in FENCE.findall(page.read_text()):
            if name := re.match(r"# (\w+\.(?:py|shard))\n", text):
                (tmp_path / name[1]).write_text(text)
            else:
                assert language != "python", f"this snippet of {page.name} would not be run:\n{text}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the command line adds to the path is undone too
    return tmp_path


@pytest.mark.slow
def test_the_scripts_print_the_losses_that_are_shown(folder):
    jobs = shown_runs("torchrun")
    assert all(arguments[: len(LAUNCH)] == LAUNCH for arguments, _ in jobs)
    commands = [arguments[len(LAUNCH) :] for arguments, _ in jobs]
    port = re.search(r"^\+(.*)", blocks(README, "diff")[0], re.MULTILINE)[1]
    (folder / "job.py").write_text(JOB.format(commands=commands, port=port))
    output = run_command(*TORCHRUN, *LAUNCH, "--local-addr", "127.0.0.1", "job.py", timeout=120)
    assert_same_losses(output, "".join(shown for _, shown in jobs))

    for arguments, shown in shown_runs("python"):  # the last one resumes from the job's checkpoint
        assert_same_losses(run_command(sys.executable, *arguments, timeout=60), shown)


def test_plan_and_verify_print_what_is_shown(folder, capsys):
    def without_last_digits(text):
        return re.sub(r"(\d\.\d{3})\d+", r"\1", text)

    for arguments, shown in shown_runs("shardfx"):
        assert cli.main(arguments) == 0
        output = without_last_digits(capsys.readouterr().out)
        parts = re.split(r"\.\.\.\n", without_last_digits(shown))
        assert re.fullmatch(".*".join(map(re.escape, parts)), output, re.DOTALL), output


def test_the_specs_in_all_pages_parse():
    specs = [text for page in PAGES for text in blocks(page, "") if re.match(r"(#.*\n)?mesh [^:\n]*\n", text)]
    assert len(specs) >= 5
    for text in specs:
        shardfx.parse(text)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """Return the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(README)] == []
