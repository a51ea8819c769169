"""The folders depend on each other in one direction, and keep torch's own parallelism out of the step."""

import ast
import graphlib
import itertools
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TORCH_PRIVATE = ROOT / "compiler" / "torch_private"
DATA_TYPES = ["ir", "errors", "torch_private"]
ALLOWED = {
    "compiler": ["shardfx.compiler"],
    "passes": ["shardfx.compiler", "shardfx.passes"],
    "runtime": ["shardfx.runtime", *(f"shardfx.compiler.{name}" for name in DATA_TYPES)],
}
PEERS = ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.tensor.parallel"]


def imports(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def under(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_those_below_it(folder):
    own = [found for found in imports(folder) if under(found[1], ["shardfx"])]
    assert own
    assert [found for found in own if not under(found[1], ALLOWED[folder])] == []


@pytest.mark.parametrize("folder", ["compiler", "passes"])
def test_compiling_touches_no_process_group(folder):
    found = [it for it in imports(folder) if under(it[1], ["torch.distributed"])]
    assert [
        it for it in found if it[0].parent != TORCH_PRIVATE and it[1] != "torch.distributed.tensor.DTensor"
    ] == []


@pytest.mark.parametrize("folder", [*ALLOWED, "shardfx"])
def test_the_source_uses_no_peer_and_keeps_private_torch_names_in_one_folder(folder):
    for file, name in imports(folder):
        assert not under(name, [*PEERS, "torch.nn.parallel"]), file
        private = name.startswith("torch.") and "._" in name
        assert not private or file.parent == TORCH_PRIVATE, f"{file} imports {name}"


def modules():
    """Each source file, by the parts of its name. Those of a package's own file end in `__init__`."""
    found = {}
    for folder in [*ALLOWED, "shardfx"]:
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            found[parts if folder == "shardfx" else ("shardfx", *parts)] = path
    return found


def imported_at_run_time(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_at_run_time(child)


def test_no_files_or_folders_import_each_other():
    known, needs = modules(), defaultdict(set)
    for source, path in known.items():
        for name in imported_at_run_time(ast.parse(path.read_text())):
            parts = tuple(name.split("."))
            choices = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
            target = next((it for it in choices if it in known), source)
            if target not in (source, ("shardfx", "__init__")):  # which imports on first use
                depth = next(n for n in itertools.count(1) if source[:n] != target[:n])
                needs[source[:depth]].add(target[:depth])
    assert ("shardfx", "compiler", "ir") in needs["shardfx", "compiler", "capture"]
    graphlib.TopologicalSorter(needs).prepare()  # raises with a cycle
