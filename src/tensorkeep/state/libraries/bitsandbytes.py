"""Keep a restore from holding the state of a bitsandbytes optimizer twice, for which its GPU may have no room."""

from typing import Any

NESTED_STATE = "__bnb_optimizer_quant_state__"
"""Its state dict has a parameter's tensors under this key. The live state has them beside the other entries."""


class _Uncopied(dict[str, Any]):
    def __deepcopy__(self, memo: object) -> dict[str, Any]:
        return dict(self)


def spare_copy(state: dict[Any, Any]) -> dict[Any, Any]:
    """One parameter's state. `load_state_dict` begins with a deep copy, which these tensors do not need."""
    return _Uncopied(state) if "state1" in state else state
