import pytest
import safetensors.torch
import torch
from support import assert_same

import tensorkeep


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_they_are_exported_as_safetensors_reads_them(tmp_path, file, name):
    if not hasattr(torch, name):
        pytest.skip("this torch lacks the dtype")
    state = {"weight": torch.arange(12, dtype=torch.uint8).view(3, 4).view(getattr(torch, name))}
    tensorkeep.save(state, file)
    tensorkeep.export(file, out := tmp_path / "out.safetensors")
    assert_same(safetensors.torch.load_file(out), state)
    assert_same(tensorkeep.load(out), state)
