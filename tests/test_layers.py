import ast

from support import ROOT, run_python

import tensorkeep

LAYERS = [
    "errors",
    "messages",
    "storage",
    "format",
    "blocks",
    "catalog",
    "writing",
    "tensors",
    "values",
    "foreign",
    "sources",
    "transfer",
    "state",
    "loader",
    "run",
    "integrations",
    "cli",
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_each_folder_imports_only_from_those_above_it():
    package = ROOT / "src" / "tensorkeep"
    for path in package.glob("*/**/*.py"):
        layer = LAYERS.index(path.relative_to(package).parts[0])
        for module in imported_modules(path):
            top, *rest = module.split(".")
            assert top != "tensorkeep" or not rest or LAYERS.index(rest[0]) <= layer, f"{path} imports {module}"
            assert top != "torch" or layer > LAYERS.index("writing"), f"{path} imports torch"


def test_integrations_are_clients_of_the_engine_and_of_nothing_below_it():
    allowed = {"tensorkeep", "tensorkeep.errors", "tensorkeep.messages"}
    allowed |= {f"tensorkeep.run.{name}" for name in ("engine", "options", "pointers", "exactness")}
    for path in (ROOT / "src" / "tensorkeep" / "integrations").rglob("*.py"):
        ours = {module for module in imported_modules(path) if module.partition(".")[0] == "tensorkeep"}
        assert {module for module in ours if not module.startswith("tensorkeep.integrations")} <= allowed, path


def test_importing_the_package_is_lazy():
    run_python("import sys, tensorkeep; assert not {'torch', 'numpy'} & set(sys.modules)")


def test_every_public_name_exists():
    assert all(getattr(tensorkeep, name).__name__ == name for name in tensorkeep.__all__)
