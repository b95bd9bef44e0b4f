import argparse
import collections
import datetime
import io
import json
import os
import pathlib
import pickle
import random
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import ROOT, assert_same, cli, flip_bit, needs_torchscript, network, noise, train_step

import tensorkeep

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = sorted(path for path in (ROOT.parent / "shared/samples").glob("*") if path.suffix != ".tsv")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "theirs.bin"


def varied():
    base, model = torch.arange(24.0).view(4, 6), network(0)
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer)
    return {
        "state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [
            base,
            base,
            base.t(),
            base[1:3, ::2],
            base[0].expand(2, 6),
            torch.empty(0, 2),
            torch.nn.Parameter(base.bfloat16()),
        ],
        "composites": [base.to_sparse(), base.to_sparse_csr(), torch.quantize_per_tensor(base, 0.5, 1, torch.qint8)],
        "conjugate": torch.ones(2, dtype=torch.complex64).mul(1j).conj(),
        "numpy": [
            np.float64(0.5),
            np.ones((2, 3), order="F").cumsum(0),
            np.array(["é"]),
            np.array([{"a": 1}]),
            np.zeros(2, [("a", ">i2")]),
            np.datetime64("2020-01-01"),
        ],
        "python": [
            {1, 2},
            b"\xff",
            bytearray(b"a"),
            1j,
            range(3),
            collections.deque([1], 2),
            collections.Counter(a=1),
            collections.defaultdict(list),
            2**70,
        ],
        "other": [
            argparse.Namespace(lr=0.1),
            pathlib.Path("a"),
            datetime.datetime.now(datetime.timezone.utc),
            torch.Size([1]),
            torch.half,
            torch.device("cuda", 0),
        ],
    }


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_a_torch_file_loads_as_torch_would_load_it(path, options):
    value = varied() | ({} if options else {"newer dtypes": torch.ones(2).to(torch.float8_e4m3fn)})
    torch.save(value, path, **options)
    loaded = tensorkeep.load(path)
    assert_same(loaded, torch.load(path, weights_only=False))
    assert loaded["views"][0] is loaded["views"][1]


def test_the_tar_form_of_2017(path):
    storages = (
        pickle.dumps(1, 2)
        + pickle.dumps((7, "cuda:0", torch.FloatStorage), 2)
        + struct.pack("<q3f", 3, 1, 2, 3)
        + pickle.dumps([], 2)
    )
    tensors = pickle.dumps(1, 2) + pickle.dumps((8, 7, None), 2) + struct.pack("<qqqq", 1, 2, 1, 1)
    value = b"\x80\x02}U\x01wctorch.nn.parameter\nParameter\n)R(U\x018QNN\x88\x89tbs."
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in {"sys_info": b"", "pickle": value, "tensors": tensors, "storages": storages}.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    assert_same(tensorkeep.load(path), {"w": torch.nn.Parameter(torch.tensor([2.0, 3.0]))})


@pytest.mark.parametrize(
    "form", ["zip", "stream", *(pytest.param(form, marks=needs_torchscript) for form in ("script", "trace"))]
)
def test_a_whole_module_gives_its_state_dict(path, form):
    model = network(0).eval()
    model.stray = torch.ones(3)
    if form in ("zip", "stream"):
        model.register_buffer("transient", torch.ones(1), persistent=False)
        model[0].parents = [model]
        torch.save(model, path, _use_new_zipfile_serialization=form == "zip")
    elif form == "script":
        torch.jit.script(model).save(path)
    else:
        torch.jit.trace(model, torch.ones(2, 4)).save(path)
    assert_same(dict(tensorkeep.load(path)), dict(model.state_dict()))


class Settings:
    pass


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_that_a_file_names_is_run(path, tmp_path):
    settings = Settings()
    settings.folder, settings.itself = pathlib.PureWindowsPath("C:/a"), settings
    torch.save({"w": torch.ones(1), "settings": settings, "trap": Trap(tmp_path / "sprung"), "class": Settings}, path)
    loaded = tensorkeep.load(path)
    assert (loaded["settings"].folder.drive, loaded["trap"].name, loaded["w"].item()) == ("C:", "posix.mkdir", 1)
    assert isinstance(loaded["class"], tensorkeep.Opaque) and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    arrays = {
        "a/b": np.ones((2, 3), order="F").cumsum(1),
        "scalar": np.array(2),
        "objects": np.array([None, 1]),
        "none": np.ones(0),
    }
    save(tmp_path / "a.npz", **arrays)
    assert_same(tensorkeep.load(tmp_path / "a.npz"), arrays)


def test_safetensors_alone_and_sharded(tmp_path):
    shards = {"1.safetensors": {"a": torch.ones(2).bfloat16()}, "2.safetensors": {"b": torch.arange(3)}}
    for name, tensors in shards.items():
        safetensors.torch.save_file(tensors, tmp_path / name)
        assert_same(tensorkeep.load(tmp_path / name), tensors)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    )
    (tmp_path / "config.json").write_text('{"layers": 2}')
    assert_same(tensorkeep.load(tmp_path), shards["1.safetensors"] | shards["2.safetensors"])
    assert tensorkeep.Checkpoint(tmp_path).config == {"layers": 2}


def test_stable_baselines(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", '{"gamma": 0.99}')
        archive.writestr("policy.pth", saved(network(0).state_dict()))
    assert_same(tensorkeep.load(path), {"data": {"gamma": 0.99}, "policy": network(0).state_dict()})


def test_a_distributed_checkpoint(folder):
    state = {"model": dict(network(0).state_dict()), "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    dcp.save(state, checkpoint_id=folder)
    assert_same(tensorkeep.load(folder), state)


def test_crcs_are_checked_when_weights_are_read_unless_there_are_none(path):
    torch.save({"w": noise(1, 0)}, path)
    flip_bit(path, 500_000)
    assert "float32 (262144,)" in cli("show", path) and "w: " in cli("verify", path, status=1)
    with pytest.raises(tensorkeep.DamagedError, match="CRC"):
        tensorkeep.load(path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": noise(1, 0)}, path)
    assert_same(tensorkeep.load(path), {"w": noise(1, 0)})


def zipped(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def saved(value, **options):
    data = io.BytesIO()
    torch.save(value, data, **options)
    return data.getvalue()


def doubling(levels):
    """Return a list that pickles to a few bytes for each level, and doubles in size with each."""
    value = []
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"\n<!DOCTYPE html><html>404", "web page"),
        (lambda: b"", "is empty"),
        (lambda: b"some notes", "no format"),
        (lambda: pickle.dumps({}), "plain pickle"),
        (lambda: saved(torch.ones(99))[:-40], "cut short"),
        (lambda: saved(torch.ones(99), _use_new_zipfile_serialization=False)[:-40], "cut short"),
        (lambda: safetensors.torch.save({"a": torch.ones(99)})[:-40], "cut short"),
        (lambda: zipped(**{"a/data.pkl": b"N" * 30_000_000}), "would inflate"),
        (lambda: zipped(**{"a/data.pkl": b"N" + b"\x85" * 100_000 + b"."}), "nests deeper"),
        (lambda: zipped(**{"data": "{}", "a.pth": zipped(**{"data": "{}", "a.pth": b""})}), "Unpack it first"),
        (lambda: saved(doubling(60)), "shared references"),
        (lambda: saved(torch.ones(1).expand(10**6, 10**6)), "past the limit"),
    ],
)
def test_bad_files_get_their_cause(path, content, cause):
    path.write_bytes(content())
    message = cli("show", path, status=1)
    assert cause in message and path.name in message


def npz():
    data = io.BytesIO()
    np.savez(data, a=np.ones((2, 2), order="F"), b=np.array([None]))
    return data.getvalue()


def without_crcs():
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return saved(varied())


@pytest.mark.parametrize(
    "content",
    [
        without_crcs,
        lambda: saved(varied(), _use_new_zipfile_serialization=False),
        lambda: saved(network(0), _use_new_zipfile_serialization=False),
        lambda: safetensors.torch.save(dict(network(0).state_dict())),
        lambda: zipped(**{"data": "{}", "policy.pth": saved({"a": torch.ones(2)})}),
        npz,
    ],
)
def test_mutated_files_load_or_raise_our_error(path, content):
    original, chance, refused = content(), random.Random(0), 0
    for _ in range(int(os.environ.get("MUTATIONS", "200"))):
        data = bytearray(original)
        for _ in range(chance.choice([1, 1, 3])):
            at = chance.randrange(len(data))
            data[at : at + chance.choice([1, 1, 1, 1, 0, 4])] = bytes(
                [chance.choice([0, 255, data[at] ^ 1, chance.randrange(256)])]
            )
        path.write_bytes(data)
        try:
            tensorkeep.load(path)
        except tensorkeep.CheckpointError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_public_files(sample, file):
    loaded = tensorkeep.load(sample)
    tensorkeep.save(loaded, file)
    assert_same(tensorkeep.load(file), loaded)
    assert len(tensorkeep.Checkpoint(sample).tensors()) > 3
    scalars = [np._core.multiarray.scalar, np.dtype, np.dtypes.Int64DType, argparse.Namespace]
    try:
        with torch.serialization.safe_globals(scalars):
            expected = dict(np.load(sample)) if sample.suffix == ".npz" else torch.load(sample, "cpu")
    except pickle.UnpicklingError:
        return
    assert_same(dict(sorted(loaded.items())), dict(sorted(expected.items())))
