"""The checkpoints that Lightning saves for its own use, and removes again: the tuners' and that of `ddp_spawn`.

Each is a folder with a run of its own, so it is no part of any training, and nothing of it stays.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from tensorkeep.integrations.kit import Options, pointer_inside
from tensorkeep.integrations.lightning.ckpt_folder import CkptFolder

_OF_A_TUNER = re.compile(r"\.(lr_find|scale_batch_size)_[0-9a-f-]{36}\.ckpt")


def is_temporary(path: Path) -> bool:
    is_from_spawn = path.name == ".temp.ckpt" and path.parent.parent == Path(tempfile.gettempdir())
    return is_from_spawn or bool(_OF_A_TUNER.fullmatch(path.name))


def save_temporary(path: Path, parts: dict[str, Any], options: Options, trainer: Any) -> None:
    """It is complete on return, because other processes read it."""
    folder = CkptFolder(path, Options(group=options.group, timeout=options.timeout, max_memory=options.max_memory))
    try:
        folder.save(
            pointer_inside(path),
            parts,
            label={},
            metrics={},
            is_replaceable=False,
            reserve_name=False,
            optimizers=(),
            modules={"state_dict": trainer.lightning_module} if trainer else {},
        )
    finally:
        folder.close()
