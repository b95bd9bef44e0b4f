import argparse
import collections
import datetime
import gzip
import io
import json
import os
import pathlib
import pickle
import pickletools
import random
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.serialization
from support import ROOT, assert_same, cli, flip_bit, needs_torchscript, network, noise, train_step
from support.other_tools import exported, frozen, npy, quantized_network, saved, zipped

import tensorkeep
from tensorkeep.errors import UnsupportedFileError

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


class OldParameter:
    def __init__(self, *arguments, state=None):
        self.arguments, self.state = arguments, state

    def __reduce__(self):
        return torch.nn.Parameter, self.arguments, self.state


@pytest.mark.parametrize("grad", [True, False])
def test_each_way_in_which_parameters_were_once_pickled(path, grad):
    data = torch.arange(2.0)
    forms = [
        OldParameter(state=(data, None, None, grad, False)),
        OldParameter(data, state=(grad, False, None)),
        OldParameter(data, grad),
    ]
    torch.save(forms, path, _use_new_zipfile_serialization=False)
    assert_same(tensorkeep.load(path), [torch.nn.Parameter(data, grad)] * 3)


@pytest.mark.parametrize("protocol", range(6))
def test_a_plain_pickle_loads_as_pickle_would_load_it(path, protocol):
    value = varied() if protocol >= 2 else {"w": torch.arange(3), "a": np.ones(2), "n": [1.5, "é"]}
    path.write_bytes(pickle.dumps(value, protocol))
    assert_same(tensorkeep.load(path), pickle.loads(path.read_bytes()))


@pytest.mark.parametrize("dumps", [pickle.dumps, saved])
def test_weights_that_skorch_and_rllib_keep_as_bytes(path, dumps):
    net, note = Settings(), pickle.dumps("stays as it is")
    vars(net).update(lr=0.1, __cuda_dependent_attributes__=dumps({"module_": network(0)}))
    path.write_bytes(pickle.dumps({"net": net, "worker": dumps({"weights": np.ones(2)}), "note": note}))
    loaded, model = tensorkeep.load(path), network(1)
    assert_same([loaded["net"].lr, loaded["worker"], loaded["note"]], [0.1, {"weights": np.ones(2)}, note])
    tensorkeep.load_into(model, path)
    assert_same(model.state_dict(), network(0).state_dict())


@pytest.mark.parametrize(
    "array",
    [np.array(2), np.ones((0, 3)), np.arange(6.0).reshape(2, 3).T, np.zeros(2, [("a", ">i2")]), np.array({"w": 1})],
)
def test_npy(path, array):
    path.write_bytes(npy(array))
    assert_same(tensorkeep.load(path), array)


@pytest.mark.parametrize(
    "dumps",
    [
        saved,
        lambda state: saved(state, _use_new_zipfile_serialization=False),
        pickle.dumps,
        safetensors.torch.save,
    ],
)
def test_gzip_around_any_format(path, dumps):
    state = {"w": noise(5, 0)}
    data = dumps(state)
    path.write_bytes(gzip.compress(data[:100], 1) + gzip.compress(data[100:], 1))
    assert_same(tensorkeep.load(path), state)


def test_an_exported_program_gives_its_state_dict(path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.register_buffer("strided", torch.arange(6).view(2, 3).bfloat16().t())
    model.register_buffer("empty", torch.ones(0))
    path.write_bytes(exported(model, torch.ones(3)))
    loaded = tensorkeep.load(path)
    assert_same(dict(sorted(loaded.items())), dict(sorted(model.state_dict().items())))
    assert loaded["0.weight"] is loaded["1.weight"]


@pytest.mark.parametrize(
    ("weights", "constants", "others"),
    [
        ("serialized_state_dict.pt", "serialized_constants.pt", ["version"]),
        ("a/data/weights/model.pt", "a/data/constants/model.pt", ["a/archive_format", "a/models/model.json"]),
    ],
)
def test_the_older_forms_of_an_exported_program(path, weights, constants, others):
    members = {weights: saved({"w": torch.nn.Parameter(torch.ones(2))}), constants: saved({})}
    path.write_bytes(zipped(**members, **dict.fromkeys(others, "")))
    assert_same(dict(tensorkeep.load(path)), {"w": torch.ones(2)})


class Settings:
    pass


class Node(dict):
    pass


@pytest.mark.parametrize("dumps", [saved, pickle.dumps, lambda value: pickle.dumps(value, 0)])
def test_a_subclass_of_dict_reads_by_key_and_by_attribute(path, file, dumps):
    config = Node({"model": Node(depth=3), 7: "seven"})
    config.frozen = True
    path.write_bytes(dumps({"config": config}))
    tensorkeep.save(tensorkeep.load(path), file)
    for source in (path, file):
        got = tensorkeep.load(source)["config"]
        assert (got["model"]["depth"], got.model.depth, got[7], got.frozen) == (3, 3, "seven", True)
        assert "model" in got and got.get("absent") is None and dict(got.model) == {"depth": 3}
        assert list(got.fields) == ["frozen", "__entries__"]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("dumps", [saved, pickle.dumps, lambda value: gzip.compress(pickle.dumps(value))])
def test_nothing_that_a_file_names_is_run(path, tmp_path, dumps):
    settings = Settings()
    settings.folder, settings.itself = pathlib.PureWindowsPath("C:/a"), settings
    trap = Trap(tmp_path / "sprung")
    value = {"w": torch.ones(1), "settings": settings, "trap": trap, "class": Settings, "worker": pickle.dumps(trap)}
    path.write_bytes(dumps(value))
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


def test_a_shard_index_is_known_by_its_name_however_it_begins(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "1.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    for notes, encoding in (("long " * 1000, "utf-8"), ("", "utf-8-sig"), ("", "utf-16")):
        index.write_text(json.dumps({"metadata": {"notes": notes}, "weight_map": {"a": "1.safetensors"}}), encoding)
        assert_same(tensorkeep.load(tmp_path), {"a": torch.ones(2)})
    causes = {"// a comment\n{}": "not valid JSON.*line 1", "version https://git-lfs": "Git LFS", "": "is empty"}
    for text, cause in causes.items():
        index.write_text(text)
        with pytest.raises(tensorkeep.CheckpointError, match=cause):
            tensorkeep.load(tmp_path)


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


def doubling(levels):
    """Return a list that pickles to a few bytes for each level, and doubles in size with each."""
    value = []
    for _ in range(levels):
        value = [value, value]
    return value


def joblib_file():
    data = io.BytesIO()
    pytest.importorskip("joblib").dump({"w": np.ones(99)}, data)
    return data.getvalue()


def nested_pickles(levels):
    data = pickle.dumps({})
    for _ in range(levels):
        data = pickle.dumps({"worker": data})
    return data


class UnforeseenParameter:
    def __reduce__(self):
        return torch.nn.Parameter, ()


ENDLESS_PICKLE = b"\x80\x02" + b"N" * 30_000_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"\n<!DOCTYPE html><html>404", "web page"),
        (lambda: b"some notes", "no format"),
        (lambda: gzip.compress(b"some notes"), "no format"),
        (lambda: gzip.compress(gzip.compress(saved({}))), "Unpack it first"),
        (joblib_file, "joblib"),
        (lambda: pickle.dumps(np.ones(3), 5, buffer_callback=lambda _: None), "outside the file"),
        (lambda: saved(UnforeseenParameter()), "does not understand (IndexError"),
        (lambda: zipped(**{"a/archive_format": "pt2", "a/data/aotinductor/model/x.so": ""}), "only compiled code"),
        (lambda: zipped(**{"a/data.pkl": ENDLESS_PICKLE}), "would inflate"),
        (lambda: gzip.compress(ENDLESS_PICKLE), "would inflate"),
        (lambda: gzip.compress(zipped(zipfile.ZIP_STORED, **{"a/data.pkl": ENDLESS_PICKLE})), "would inflate"),
        (lambda: gzip.compress(npy(np.array([None])) + ENDLESS_PICKLE), "would inflate"),
        (lambda: gzip.compress(npy(np.ones(1))) + gzip.compress(bytes(1 << 24)) * 200, "would inflate"),
        (lambda: zipped(**{"a/data.pkl": b"N" + b"\x85" * 100_000 + b"."}), "nests deeper"),
        (lambda: zipped(**{"data": "{}", "a.pth": zipped(**{"data": "{}", "a.pth": b""})}), "Unpack it first"),
        (lambda: nested_pickles(9), "files inside files"),
        (lambda: saved(doubling(60)), "shared references"),
        (lambda: pickle.dumps({"worker": pickle.dumps(doubling(60))}), "shared references"),
        (lambda: saved(torch.ones(1).expand(10**6, 10**6)), "past the limit"),
    ],
)
def test_a_file_that_we_do_not_read_gets_its_cause_and_is_not_called_damaged(path, content, cause):
    path.write_bytes(content())
    with pytest.raises(UnsupportedFileError) as raised:
        tensorkeep.load(path)
    message = str(raised.value)
    assert cause in message and path.name in message and "damaged" not in message
    assert isinstance(raised.value, tensorkeep.DamagedError)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: saved(torch.ones(99))[:-40], "cut short"),
        (lambda: saved(torch.ones(99), _use_new_zipfile_serialization=False)[:-40], "cut short"),
        (lambda: saved({}, _use_new_zipfile_serialization=False).replace(b"\xfc", b"\xfd", 1), "magic number"),
        (lambda: safetensors.torch.save({"a": torch.ones(99)})[:-40], "cut short"),
        (lambda: pickle.dumps({"a": torch.ones(99)})[:-40], "cut short"),
        (lambda: npy(np.ones(99))[:-40], "cut short"),
        (lambda: gzip.compress(saved(torch.ones(99)))[:-40], "cut short"),
        (lambda: gzip.compress(npy(np.ones(99)), 0).replace(b"\xf0\x3f", b"\xf1\x3f", 1), "CRC"),
    ],
)
def test_a_damaged_file_gets_its_cause(path, content, cause):
    path.write_bytes(content())
    message = cli("verify", path, status=1)
    assert cause in message and path.name in message and "1 damaged" in message


def test_verify_counts_a_file_that_it_cannot_read_apart_from_damage(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "epoch_1.pt")
    (tmp_path / "epoch_2.pt").write_bytes(b"GGUF")
    for source in (tmp_path, tmp_path / "epoch_2.pt"):
        report = cli("verify", source, "--json", status=1)
        assert report["damage"] == [] and "GGUF" in report["not_read"][0]
        assert "damaged" not in cli("verify", source, status=1)


def npz():
    data = io.BytesIO()
    np.savez(data, a=np.ones((2, 2), order="F"), b=np.array([None]))
    return data.getvalue()


def without_crcs(content=lambda: saved(varied())):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return content()


@pytest.mark.parametrize(
    "content",
    [
        without_crcs,
        lambda: saved(varied(), _use_new_zipfile_serialization=False),
        lambda: saved(network(0), _use_new_zipfile_serialization=False),
        lambda: safetensors.torch.save(dict(network(0).state_dict())),
        lambda: zipped(**{"data": "{}", "policy.pth": saved({"a": torch.ones(2)})}),
        npz,
        lambda: npy(np.ones((2, 2), order="F")),
        lambda: npy(np.array({"w": torch.ones(2)})),
        lambda: pickle.dumps(varied()),
        lambda: pickle.dumps({"worker": pickle.dumps(network(0))}, 3),
        lambda: pickle.dumps({"w": np.ones(2)}, 0),
        lambda: gzip.compress(saved(varied())),
        lambda: saved(quantized_network(0), _use_new_zipfile_serialization=False),
        lambda: without_crcs(lambda: exported(network(0).eval(), torch.ones(2, 4))),
        pytest.param(lambda: frozen(quantized_network(0)), marks=needs_torchscript),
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
    assert refused > 20


def skorch_weights(sample):
    """Read them with pickle and torch, and with an empty module in place of each class of skorch's."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "_load_from_bytes":
                return lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=False)
            if module.partition(".")[0] in ("torch", "collections", "builtins"):
                return super().find_class(module, name)
            return type(name, (torch.nn.Module,), {})

    operations = pickletools.genops(sample.read_bytes())
    inner = max((argument for _, argument, _ in operations if isinstance(argument, bytes)), key=len)
    return dict(Unpickler(io.BytesIO(inner)).load()["module_"].state_dict())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_public_files(sample, file):
    loaded = tensorkeep.load(sample)
    tensorkeep.save(loaded, file)
    assert_same(tensorkeep.load(file), loaded)
    if sample.suffix == ".npy":
        assert_same(loaded, np.load(sample))
        return
    assert len(tensorkeep.Checkpoint(sample).tensors()) > 3
    if sample.suffix == ".pkl":
        assert_same(dict(loaded.module_), skorch_weights(sample))
        return
    scalars = [np._core.multiarray.scalar, np.dtype, np.dtypes.Int64DType, argparse.Namespace]
    try:
        with torch.serialization.safe_globals(scalars):
            expected = dict(np.load(sample)) if sample.suffix == ".npz" else torch.load(sample, "cpu")
    except pickle.UnpicklingError:
        return
    assert_same(dict(sorted(loaded.items())), dict(sorted(expected.items())))
