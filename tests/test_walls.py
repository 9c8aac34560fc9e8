"""The import graph: data flows one way, and each heavy library has one importer."""

import ast
import re

import pytest

from ndbatch import NDArrayIter
from ndbatch.backends import Adapter
from tests.support import ROOT, python

pytestmark = pytest.mark.once
LAYERS = {"plan", "sources", "batchify", "backends", "workers"}
SHARED = {"arguments", "arrays", "batch", "casting", "columns", "foreign", "lazy", "machine"}
SHARED |= {"stats", "storage", "text"}
THIN_DOORS = ("mxnet.py", "keras.py", "torch.py", "cli.py")
ONLY_IMPORTER = {
    "h5py": "sources/hdf5/",
    "torch": ("backends/torch.py", "torch.py"),
    "jax": "backends/jax.py",
    "mxnet": "mxnet.py",
    "keras": "keras.py",
}


def imports():
    for file in (ROOT / "ndbatch").rglob("*.py"):
        name = file.relative_to(ROOT / "ndbatch").as_posix()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield from ((name, [*node.module.split("."), a.name]) for a in node.names)


def test_layers_import_only_themselves_and_the_shared_types():
    edges = {(name.split("/")[0], path[1]) for name, path in imports() if path[0] == "ndbatch"}
    assert {a for a, _ in edges} >= LAYERS
    assert [(a, b) for a, b in edges if a in LAYERS and b not in {a, *SHARED}] == []


def test_the_shared_types_import_only_each_other():
    edges = {
        (re.split("[/.]", name)[0], path[1]) for name, path in imports() if path[0] == "ndbatch"
    }
    assert {a for a, _ in edges} >= {"batch", "columns", "storage"}
    assert [(a, b) for a, b in edges if a in SHARED and b not in SHARED] == []


def test_reading_knows_neither_the_doors_nor_the_views():
    inside = (path for name, path in imports() if name.startswith("reading/"))
    used = {path[1] for path in inside if path[0] == "ndbatch"}
    assert used - SHARED == {"plan", "sources", "reading", "backends", "workers"}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(door):
    """Return the private names that a module defines or sets on `self`, and those that it uses."""
    own, used = set(), set()
    for node in ast.walk(ast.parse((ROOT / "ndbatch" / door).read_text())):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            on_self = getattr(node.value, "id", None) == "self"
            (own if on_self and isinstance(node.ctx, ast.Store) else used).add(node.attr)
    return set(filter(private, own)), set(filter(private, used))


@pytest.mark.parametrize("door", THIN_DOORS)
def test_a_thin_door_neither_uses_nor_overrides_a_private_member_of_another(door):
    own, used = private_names(door)
    assert used - own == set()
    assert own & {*dir(NDArrayIter([1])), *dir(Adapter)} == set()


def test_each_heavy_library_has_one_importer():
    found = [(name, path[0]) for name, path in imports() if path[0] in ONLY_IMPORTER]
    assert {library for _, library in found} == set(ONLY_IMPORTER)
    assert [(n, library) for n, library in found if not n.startswith(ONLY_IMPORTER[library])] == []


def test_using_ndbatch_imports_no_framework():
    code = """
        import sys, ndbatch
        list(ndbatch.NDArrayIter([1, 2, 3], shuffle=True))
        print(sorted({"torch", "jax", "pandas", "mxnet", "keras", "loky"} & set(sys.modules)))
    """
    assert python(code).strip() == "[]"


def test_only_the_keras_door_looks_at_its_callers():
    looks = re.compile(r"currentframe|_getframe|f_back|inspect\.stack|(walk|extract)_stack")
    found = [p.name for p in (ROOT / "ndbatch").rglob("*.py") if looks.search(p.read_text())]
    assert found == ["keras.py"]
