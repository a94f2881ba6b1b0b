"""Imports point down one list, between subfolders too, and private torch names stay in `_torch`."""

import ast
import re
from pathlib import Path

import actnn

ROOT = Path(actnn.__file__).parent
LAYERS = "__main__ __init__ dataloader layers scoped_class compat resuming named_models auditing"
LAYERS += " estimating compressor"
LAYERS += (
    " custom compiled scope membership options libraries reporting eager logits capture runtime"
)
LAYERS += " entry_points noise plan rules graph codec cpp_extension _torch"


def imports_of(path):
    """Those that run at import; a type checker's do not."""
    nodes = [x for x in ast.parse(path.read_text()).body if isinstance(x, ast.ImportFrom)]
    names = {f"{x.module}{end}" for x in nodes for each in x.names for end in ("", f".{each.name}")}
    return {name for name in names if name.startswith("actnn.")}


def test_imports_point_down_and_no_two_files_import_each_other():
    layers = LAYERS.split()
    files = {
        ".".join(x.relative_to(ROOT.parent).with_suffix("").parts): x for x in ROOT.rglob("*.py")
    }
    imports = {name: imports_of(path) for name, path in files.items()}
    for name, others in imports.items():
        own = layers.index(name.split(".")[1])
        assert [x for x in others if x.split(".")[1] in layers[:own]] == [], name
        assert [x for x in others if name in imports.get(x, ())] == [], name


def test_only_one_package_names_torchs_private_modules():
    private = re.compile(r"torch(\.\w+)*\._[A-Za-z]")
    found = [
        x.name
        for x in ROOT.rglob("*.py")
        if "_torch" not in x.parts and private.search(x.read_text())
    ]
    assert found == []
