import json
import shutil

import pytest
import safetensors.torch
import torch
from support import MIB, assert_same, bytes_in, flip_tensor, noise

import tensorkeep


def written_by(run, folder, step, **arguments):
    before = bytes_in(folder)
    run.save(step, block=True, **arguments)
    return bytes_in(folder) - before


def lora(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 1024).requires_grad_(False), torch.nn.Linear(1024, 8))


def test_a_frozen_base_is_stored_once_across_restarts_too(folder):
    for step in (1, 3):
        run, model = tensorkeep.Run(folder), lora(step)
        run.track(model=model)
        run.resume()
        for later in (step, step + 1):
            model[1].weight.data.add_(1)
            assert written_by(run, folder, later) < (9 * MIB if later == 1 else 60_000)
    assert_same(tensorkeep.load(folder)["model"], model.state_dict())


def test_a_change_that_moves_no_version_counter_is_saved(folder):
    run, model = tensorkeep.Run(folder), lora(0)
    run.track(model=model)
    run.save(1, block=True)
    model[0].weight.data[500, 3] = 7
    assert MIB < written_by(run, folder, 2) < 1.1 * MIB
    assert_same(tensorkeep.load(folder)["model"], model.state_dict())


def test_equal_blocks_are_stored_once_and_load_apart(folder):
    weight = noise(3, 0)
    state = {"a": weight, "tied": weight, "equal": weight.clone(), "zeros": torch.zeros(2 * MIB)}
    assert written_by(tensorkeep.Run(folder), folder, 1, state=state) < 4.1 * MIB
    loaded = tensorkeep.load(folder)
    assert_same(loaded, state)
    assert loaded["a"] is loaded["tied"] and loaded["a"].data_ptr() != loaded["equal"].data_ptr()


def test_a_writer_that_has_not_read_a_block_verifies_it_before_borrowing(folder):
    state = {"sound": noise(2, 0), "rotten": noise(2, 1)}
    tensorkeep.Run(folder).save(1, state=state, block=True)
    flip_tensor(folder, 1, "rotten")
    assert 2 * MIB < written_by(tensorkeep.Run(folder), folder, 2, state=state) < 2.1 * MIB
    assert_same(tensorkeep.load(folder), state)


def test_full_borrows_nothing(folder):
    run, state = tensorkeep.Run(folder), {"w": noise(2, 0)}
    run.save(1, state=state, block=True)
    assert written_by(run, folder, 2, state=state, full=True) > 2 * MIB


@pytest.mark.parametrize("purged", ["data/*.safetensors", "data", "*"])
def test_purged_files_are_written_again(folder, purged):
    run, state = tensorkeep.Run(folder), {"w": noise(2, 0)}
    run.save(1, state=state, block=True)
    for path in list(folder.glob(purged)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    run.save(2, state=state, block=True)
    assert_same(tensorkeep.load(folder), state)


def test_waste_compacts_itself_and_files_stay_few(folder):
    run, buffer = tensorkeep.Run(folder), noise(12, 0)
    for step in range(30):
        buffer[(step * 7 % 12) * MIB // 4] += 1
        run.save(step, state={"buffer": buffer}, block=True)
        record = json.loads((folder / f"checkpoints/{step + 1:08d}.json").read_text())
        assert sum(file["size"] for file in record["files"]) < 24.2 * MIB
    assert_same(tensorkeep.load(folder)["buffer"], buffer)


def test_data_files_are_safetensors_and_large_parts_keep_apart(folder):
    state = {
        "model": {"w": noise(2, 0)},
        "optimizer": {"m": noise(2, 1).double()},
        "tiny": {n: torch.tensor(n) for n in range(3000)},
    }
    tensorkeep.Run(folder).save(1, state=state, block=True)
    files = [safetensors.torch.load_file(path) for path in folder.glob("data/*.safetensors")]
    assert sorted(map(len, files)) == [1, 1, 1]
    assert_same(next(file["optimizer/m"] for file in files if "optimizer/m" in file), state["optimizer"]["m"])


def test_a_save_writes_tens_of_files_at_most(folder):
    state = {f"part{n}": noise(1.01, n) for n in range(50)}
    tensorkeep.Run(folder).save(1, state=state, block=True)
    assert len(list(folder.glob("data/*"))) <= 36
    assert_same(tensorkeep.load(folder), state)
