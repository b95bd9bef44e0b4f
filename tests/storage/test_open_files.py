"""Windows neither deletes nor replaces a file that is open. Elsewhere these pass without trying anything again."""

import contextlib
import io
import sys
import threading
from unittest import mock

import pytest
from support import assert_same, files_in, noise, steps_of

import tensorkeep
from tensorkeep.storage.locations import open_storage


def test_a_prune_beside_a_reader_leaves_its_files_to_a_later_prune(folder):
    with tensorkeep.Run(folder, keep_last=1) as run:
        run.save(1, state={"weight": noise(2, 1)}, block=True)
        with contextlib.ExitStack() as reader:
            for path in folder.glob("*/*"):
                reader.enter_context(path.open("rb"))
            for step in (2, 3):
                run.save(step, state={"weight": noise(2, step)}, block=True)
            assert steps_of(folder) == [3]
        run.save(4, state={"weight": noise(2, 4)})
    assert sum(size > 1 << 20 for size in files_in(folder).values()) == 1
    assert_same(tensorkeep.load(folder), {"weight": noise(2, 4)})


def test_a_file_is_replaced_once_its_reader_has_closed_it(file):
    tensorkeep.save({"n": 1}, file)
    closing = threading.Timer(0.2, file.open("rb").close)
    closing.start()
    tensorkeep.save({"n": 2}, file)
    closing.join()
    assert tensorkeep.load(file) == {"n": 2}


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows refuses to replace an open file")
def test_a_file_that_stays_open_is_left_as_it_was(file):
    tensorkeep.save({"n": 1}, file)
    with file.open("rb"), pytest.raises(tensorkeep.CheckpointError, match="has the file open, close it"):
        tensorkeep.save({"n": 2}, file)
    assert tensorkeep.load(file) == {"n": 1}
    assert list(files_in(file.parent)) == [file.name]


def test_windows_reads_a_file_that_was_being_replaced(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    storage = open_storage(tmp_path)
    answers = [PermissionError(), io.FileIO(tmp_path / "file")]
    with mock.patch("sys.platform", "win32"), mock.patch("io.FileIO", side_effect=answers):
        assert storage.read("file") == b"data"


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_what_was_loaded_does_not_hold_its_file_open(tmp_path, file, suffix):
    out = tmp_path / f"out{suffix}"
    loaded = []
    for seed in (1, 2):
        tensorkeep.save({"weight": noise(2, seed)}, file)
        tensorkeep.export(file, out)
        loaded.append(tensorkeep.load(out))
    assert_same(loaded, [{"weight": noise(2, 1)}, {"weight": noise(2, 2)}])
