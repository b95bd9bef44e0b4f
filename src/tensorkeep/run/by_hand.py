"""Guess whether a script calls `Run.save` itself, before it has done so."""

import dis
import itertools
from types import CodeType, FrameType, FunctionType

_OTHER_SAVERS = ("torch", "np", "numpy", "tensorkeep")


def may_save_by_hand(frame: FrameType) -> bool:
    """Whether this code has a `.save`, or a function or method of its module that it names has, however deep."""
    # Not `f_locals`: reading that makes a copy, which would keep the script's tensors alive.
    classes = [value for value in list(frame.f_globals.values()) if issubclass(type(value), type)]
    scopes = [frame.f_globals, *(vars(own) for own in classes if own.__module__ == frame.f_globals.get("__name__"))]
    unread, seen = [frame.f_code], {frame.f_code}
    while unread:
        code = unread.pop()
        if "save" in code.co_names and _has_save(code):
            return True
        named = [scope[name] for name in code.co_names for scope in scopes if name in scope]
        inner = [*code.co_consts, *(value.__code__ for value in named if type(value) is FunctionType)]
        found = {other for other in inner if isinstance(other, CodeType)} - seen
        unread += found
        seen |= found
    return False


def _has_save(code: CodeType) -> bool:
    pairs = itertools.pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "save" and owner.argval not in _OTHER_SAVERS
        for owner, step in pairs
    )
