"""Check for the private names of other libraries that we rely on, which any of their releases may change."""

import sys
import types

from tensorkeep.errors import UnsupportedValueError


def require_names(library: str, owner: object, *names: str) -> None:
    """Without one of these, a save or a resume would go wrong with no sign of it."""
    for name in names:
        if not hasattr(owner, name):
            shown = owner.__name__ if isinstance(owner, (type, types.ModuleType)) else type(owner).__name__
            raise unknown_release(library, f"{shown}.{name}")


def unknown_release(library: str, lacking: str) -> UnsupportedValueError:
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return UnsupportedValueError(
        f"{library} {version} has no {lacking}, which tensorkeep needs for an exact resume. Upgrade tensorkeep, or "
        f"install another release of {library}."
    )
