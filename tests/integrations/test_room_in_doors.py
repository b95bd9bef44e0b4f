import re
import runpy
from unittest import mock

import lightning
import pytest
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from support import ROOT, fill_disk, steps_of
from support.trainers import plain, trained

from tensorkeep.integrations.lightning import TensorkeepCheckpointIO
from tensorkeep.integrations.transformers import with_tensorkeep
from tensorkeep.storage.local import LocalFolder

pytestmark = pytest.mark.filterwarnings("ignore")

Trainer = with_tensorkeep(transformers.Trainer)


def fit(folder, **saving):
    model = runpy.run_path(str(ROOT / "examples/with_lightning.py"))["Regression"]()
    callbacks = [ModelCheckpoint(folder, **saving)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_steps=8, plugins=[TensorkeepCheckpointIO()], callbacks=callbacks, **quiet).fit(model)


@pytest.mark.parametrize(
    ("train", "option", "saves"),
    [
        (lambda folder: trained(plain(Trainer, folder)), "save_total_limit", 4),
        (lambda folder: trained(plain(Trainer, folder, save_total_limit=2)), "save_total_limit", 3),
        (lambda folder: fit(folder, every_n_train_steps=2, save_top_k=-1), "save_top_k", 4),
    ],
)
def test_a_door_foresees_what_its_framework_will_keep(folder, caplog, train, option, saves):
    def room_for_one_and_a_half_more(storage):
        files = [path for path in folder.glob("tensorkeep/data/00000001-*") if path.suffix != ".spare"]
        return sum(path.stat().st_size for path in files) * 3 // 2 or None

    with mock.patch.object(LocalFolder, "free_bytes", room_for_one_and_a_half_more):
        train(folder)
    need, each = re.search(rf"will need ([\d.]+) kB by step 8, at ([\d.]+) kB.*{option}", caplog.text).groups()
    assert round(float(need) / float(each)) == saves and "only at the end" not in caplog.text


@pytest.mark.parametrize(
    "train",
    [lambda folder: trained(plain(Trainer, folder, save_steps=500)), lambda folder: fit(folder, every_n_epochs=9)],
)
def test_a_door_says_that_it_will_save_only_at_the_end(folder, caplog, train):
    train(folder)
    assert caplog.text.count("only at the end") == 1


def test_a_trainer_restarts_on_a_full_disk_with_a_lower_limit(small_disk):
    trained(plain(Trainer, small_disk / "out"))
    fill_disk(small_disk)
    trained(plain(Trainer, small_disk / "out", max_steps=10, save_total_limit=1), resume=True)
    assert steps_of(small_disk / "out/tensorkeep") == [10]
