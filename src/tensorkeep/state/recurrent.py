"""Find the recurrent layers whose dropout no checkpoint can hold.

cuDNN draws it from a state of its own on each GPU, which torch offers no way to read. Torch seeds that state from the
GPU's generator at its first use, and again whenever the generator has been set. So a resumed run draws other masks.
"""

from collections.abc import Iterator

import torch

CUDNN_DROPOUT = (
    "cuDNN keeps the dropout state of these layers to itself, so a resume is not bit-identical. For one that is, "
    "give them dropout=0, and put nn.Dropout between single layers:"
)


def layers_with_cudnn_dropout(module: torch.nn.Module, name: str) -> Iterator[str]:
    for path, layer in module.named_modules(prefix=name):
        if not (isinstance(layer, torch.nn.RNNBase) and layer.dropout):
            continue
        weight = next(layer.parameters(), None)
        if weight is None or not torch.backends.cudnn.is_acceptable(weight):
            continue
        if layer.training or weight.requires_grad:  # One that learns may be in evaluation mode only for the moment.
            yield f"{path}, a {type(layer).__name__} with dropout={layer.dropout}"
