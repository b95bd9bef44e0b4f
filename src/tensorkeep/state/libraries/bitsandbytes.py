"""Keep a restore from holding the state of a bitsandbytes optimizer twice, for which its GPU may have no room."""

from typing import Any

from tensorkeep.state.kinds.kind import Library


class Bitsandbytes(Library):
    def nests_state_under(self, key: Any) -> bool:
        return bool(key == "__bnb_optimizer_quant_state__")

    def state_to_load(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """`load_state_dict` begins with a deep copy, which these tensors do not need."""
        return _Uncopied(state) if "state1" in state else state


class _Uncopied(dict[str, Any]):
    def __deepcopy__(self, memo: object) -> dict[str, Any]:
        return dict(self)
