"""The bytes of files as other tools write them."""

import io
import zipfile

import numpy as np
import torch
from torch import nn
from torch.ao import quantization


def written(write):
    data = io.BytesIO()
    write(data)
    return data.getvalue()


def saved(value, **options):
    return written(lambda file: torch.save(value, file, **options))


def npy(array):
    return written(lambda file: np.save(file, array))


def scripted(model):
    return written(lambda file: torch.jit.save(torch.jit.script(model), file))


def frozen(model):
    return written(lambda file: torch.jit.save(torch.jit.freeze(torch.jit.script(model.eval())), file))


def exported(model, *inputs):
    return written(lambda file: torch.export.save(torch.export.export(model, inputs), file))


def zipped(compression=zipfile.ZIP_DEFLATED, /, **members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def quantized_network(seed):
    """It takes images of the shape (2, 2, 2)."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(12, 2)]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)
    model(torch.randn(4, 2, 2, 2))
    return quantization.convert(model)
