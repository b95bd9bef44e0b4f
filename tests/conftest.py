import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")

# Tests run side by side, and start processes of their own.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def folder(tmp_path):
    """Where a run goes. It does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"
