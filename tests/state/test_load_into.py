import pytest
import torch
from support import assert_same, network, train_step
from torch import nn

import tensorkeep
from tensorkeep import MismatchError, load_into


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "saved", ["body.", "module.body.", "_orig_mod.module.body._checkpoint_wrapped_module.", "body.module."]
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_wrappers_on_either_side(saved, wrap):
    report = load_into(
        wrap(nn.ModuleDict({"body": wrap(model := network(1))})), prefixed(saved, network(0).state_dict())
    )
    assert_same(model.state_dict(), network(0).state_dict())
    assert len(report.loaded) == 9


def test_a_real_child_called_module_survives_and_a_collision_raises():
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    saved.module, live.module = nn.Linear(2, 2), nn.Linear(2, 2)
    load_into(live, prefixed("module.", saved.state_dict()))
    assert_same(live.state_dict(), saved.state_dict())
    with pytest.raises(MismatchError, match="are both"):
        load_into(nn.Linear(2, 2), saved.state_dict(), strict=False)


def test_no_match_suggests_the_rename():
    state, model = prefixed("encoder.", network(0).state_dict()), nn.ModuleDict({"body": network(1)})
    with pytest.raises(MismatchError, match=r"rename=\{'encoder.': 'body.'\}"):
        load_into(model, {"epoch": 1, "state_dict": state}, strict=False)
    assert load_into(model, state, rename={"encoder.": "body."}).renamed["encoder.0.bias"] == "body.0.bias"


def test_a_new_head_and_a_padded_vocabulary(file):
    saved = nn.ModuleDict(
        {"words": nn.Embedding(5, 2), "norm": nn.LayerNorm(2), "head": nn.Linear(2, 9), "old": nn.PReLU()}
    )
    live = nn.ModuleDict(
        {"words": nn.Embedding(8, 2), "norm": nn.LayerNorm(2).half(), "head": nn.Linear(2, 3), "new": nn.PReLU()}
    )
    tensorkeep.save(saved, file)
    padding = live.words.weight[5:].clone()
    with pytest.raises(MismatchError, match=r"skip=\['words.\*', 'head.\*'\]"):
        load_into(live, file, strict=False)
    report = load_into(live, file, strict=False, mismatch={"words.*": "overlap", "head.*": "skip"})
    assert torch.equal(live.words.weight, torch.cat([saved.words.weight, padding]))
    assert (report.skipped, report.missing, report.unexpected) == (
        ["head.weight", "head.bias"],
        ["new.weight"],
        ["old.weight"],
    )
    assert "words.weight (5, 2) -> (8, 2)" in str(report) and report.cast["norm.bias"] == ("float32", "float16")


def test_the_one_state_that_fits_is_found(tmp_path):
    optimizer = torch.optim.Adam((model := network(0)).parameters())
    train_step(model, optimizer)
    state = {
        "critic": network(2, width=3).state_dict(),
        "nets": {"G": model.state_dict()},
        "opt": optimizer.state_dict(),
    }
    torch.save(state, path := tmp_path / "gan.pt")
    load_into(fresh := network(1), [tmp_path / "absent.pt", path])
    load_into(fresh_optimizer := torch.optim.Adam(fresh.parameters()), path)
    assert_same((fresh.state_dict(), fresh_optimizer.state_dict()), (model.state_dict(), optimizer.state_dict()))
    with pytest.raises(MismatchError, match="Several.*'nets/G', 'ema'"):
        load_into(fresh, state | {"ema": network(3).state_dict()})
    (tmp_path / "absent.pt").write_bytes(b"")
    with pytest.raises(tensorkeep.DamagedError):
        load_into(fresh, [tmp_path / "absent.pt", path])


def test_by_order():
    state = {f"k{n}": value for n, value in enumerate(network(0).state_dict().values())}
    load_into(model := network(1), state, match="order")
    assert_same(model.state_dict(), network(0).state_dict())
    for other, cause in ((nn.Linear(4, 8), "9 saved tensors cannot fill 2"), (network(0, width=3), r"saved \(8, 4\)")):
        with pytest.raises(MismatchError, match=cause):
            load_into(other, state, match="order")


def test_a_name_stands_for_its_module_and_one_that_matches_nothing_warns():
    saved = network(0).state_dict()
    assert tensorkeep.load_into(network(1), saved, skip="3").skipped == ["3.weight", "3.bias"]
    assert tensorkeep.load_into(network(1, width=9), saved, mismatch="skip").loaded == [
        "1.num_batches_tracked",
        "3.bias",
    ]
    for option in ({"skip": "haed.*"}, {"rename": {"haed.": "3."}}, {"mismatch": {"haed.*": "skip"}}):
        with pytest.warns(UserWarning, match="'haed.*matches no key"):
            tensorkeep.load_into(network(1), saved, **option)


def test_another_sort_of_optimizer_in_another_tools_file(tmp_path):
    model = network(0)
    torch.save(torch.optim.Adam(model.parameters()).state_dict(), tmp_path / "adam.pt")
    with pytest.raises(tensorkeep.MismatchError, match="saved without momentum, dampening, so not by SGD"):
        tensorkeep.load_into(torch.optim.SGD(model.parameters()), tmp_path / "adam.pt")
