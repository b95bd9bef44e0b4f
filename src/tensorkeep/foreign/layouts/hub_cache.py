"""A model's folder in Hugging Face's cache: `snapshots/` has a folder for each revision, and `refs/` names them."""

from tensorkeep.errors import NotFoundError
from tensorkeep.foreign.folder import Folder
from tensorkeep.messages import choices

_MAIN = "refs/main"


def cached_snapshot(folder: Folder) -> Folder | None:
    """Return the snapshot that `main` means, or else the only one. Any other sort of folder gives None."""
    names = folder.names()
    has_cache_name = folder.label.rstrip("/").rpartition("/")[2].startswith("models--")
    if "snapshots" not in names or not (has_cache_name or "refs" in names or "blobs" in names):
        return None
    snapshots = folder.inside("snapshots")
    revisions = [name for name in snapshots.names() if snapshots.is_folder(name)]
    advice = f"Name one of the folders in {snapshots.label}: {choices(revisions)}."
    if folder.is_file(_MAIN):
        revision = folder.text(_MAIN).strip()
        if revision not in revisions:
            raise NotFoundError(f"{folder.place(_MAIN)} names {revision[:60]!r}, which is not in the cache. {advice}")
        return snapshots.inside(revision)
    if len(revisions) != 1:
        raise NotFoundError(f"{folder.label} has no {_MAIN} to say which revision is meant. {advice}")
    return snapshots.inside(revisions[0])
