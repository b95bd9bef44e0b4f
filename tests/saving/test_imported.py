import importlib.metadata

import pytest
from support import cli, run_python

import tensorkeep

SCRIPT = """
import pathlib, sys
from tensorkeep import Run
CLIP = 1
from nets import secrets
import acme.auth
for name, (old, new) in eval(sys.argv[2]).items():
    path = pathlib.Path(__file__).parent / name
    path.write_text(path.read_text().replace(old, new))
with Run(sys.argv[1]) as run:
    run.save(1, state={"x": 1}, block=True)
    import late
    pathlib.Path(secrets.__file__).write_text("edited between saves")
    run.save(2, state={"x": 1})
"""
FILES = {
    "train.py": SCRIPT,
    "late.py": "",
    "unused.py": "",
    "nets/__init__.py": "",
    "nets/secrets.py": "WIDTH = 111\nclass Net:\n    def forward(self):\n        return 222\n",
    "libs/acme/auth/__init__.py": "",
    "libs/acme_auth-1.5.dist-info/RECORD": "acme/auth/__init__.py,,\n",
    "libs/acme/other/__init__.py": "",
    "libs/acme_other-2.0.dist-info/RECORD": "acme/other/__init__.py,,\n",
}
LAUNCH = """
import runpy, sys
project = sys.argv.pop(1)
sys.path[:0] = [project, project + "/libs"]
sys.dont_write_bytecode = True
runpy.run_path(project + "/train.py", run_name="__main__")
"""


def job(project, files=FILES, edits=None):
    """Run a project that is in no repository. It makes `edits` to itself after its imports."""
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    run_python(LAUNCH, project, project / "run", repr(edits or {}))
    return project / "run"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return job(tmp_path_factory.mktemp("original"))


def test_the_users_files_are_hashed_and_imported_distributions_have_versions(original):
    first, second = (tensorkeep.Checkpoint(f"{original}@{step}").provenance for step in (1, 2))
    assert list(first.code) == ["nets/__init__.py", "nets/secrets.py", "train.py"]
    assert second.code == {**first.code, "late.py": first.code["nets/__init__.py"]}
    assert first.versions["acme-auth"] == "1.5" and "acme-other" not in first.versions
    assert first.versions["typing-extensions"] == importlib.metadata.version("typing_extensions")
    assert not [path for path in original.rglob("*") if path.is_file() and b"WIDTH" in path.read_bytes()]


def test_diff_names_the_files_and_versions_that_differ(original, tmp_path):
    files = {name.replace("1.5", "1.6"): text.replace("111", "112") for name, text in FILES.items()}
    other = job(tmp_path, files | {"unused.py": "x = 1"})
    found = cli("diff", original, other, "--json")
    assert list(found["code"]) == ["nets/secrets.py"]
    assert found["provenance"]["versions.acme-auth"] == ["'1.5'", "'1.6'"]
    assert "nets/secrets.py" in cli("diff", original, other)


@pytest.mark.parametrize("edit", [("111", "112"), ("222", "223")])
def test_an_edit_after_the_import_is_not_taken_for_the_code_that_ran(original, tmp_path, edit):
    edited = job(tmp_path, edits={"train.py": ("CLIP = 1", "CLIP = 2"), "nets/secrets.py": edit})
    code = tensorkeep.Checkpoint(edited).provenance.code
    assert code["train.py"] == code["nets/secrets.py"] == "edited while running"
    # The script's bytecode shows that it was the same.
    assert list(cli("diff", original, edited, "--json")["code"]) == ["nets/secrets.py"]


def test_a_checkpoint_without_a_record_of_its_code_is_not_said_to_differ(original, file):
    tensorkeep.save({"x": 1}, file)
    assert cli("diff", original, file, "--json")["code"] == {}
