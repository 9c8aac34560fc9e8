"""The import graph: data flows one way, and each heavy library has one importer."""

import ast

from tests.support import ROOT, python

LAYERS = {"plan", "sources", "batchify", "adapters", "workers"}
SHARED = {"arguments", "arrays", "batch", "casting"}
ONLY_IMPORTER = {
    "h5py": "sources/hdf5/",
    "torch": "adapters/torch.py",
    "jax": "adapters/jax/",
    "mxnet": "mxnet.py",
    "keras": "keras.py",
}


def imports():
    for path in (ROOT / "ndbatch").rglob("*.py"):
        name = path.relative_to(ROOT / "ndbatch").as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield from ((name, [*node.module.split("."), a.name]) for a in node.names)


def test_layers_import_only_themselves_and_the_shared_types():
    edges = {(name.split("/")[0], parts[1]) for name, parts in imports() if parts[0] == "ndbatch"}
    assert {a for a, _ in edges} >= LAYERS
    assert [(a, b) for a, b in edges if a in LAYERS and b not in {a, *SHARED}] == []


def test_each_heavy_library_has_one_importer():
    found = [(name, parts[0]) for name, parts in imports() if parts[0] in ONLY_IMPORTER]
    assert {library for _, library in found} == set(ONLY_IMPORTER)
    assert [(n, library) for n, library in found if not n.startswith(ONLY_IMPORTER[library])] == []


def test_using_ndbatch_imports_no_framework():
    code = """
        import sys, ndbatch
        list(ndbatch.NDArrayIter([1, 2, 3], shuffle=True))
        print(sorted({"torch", "jax", "pandas", "mxnet", "keras", "loky"} & set(sys.modules)))
    """
    assert python(code).strip() == "[]"
