"""The slow parts of a trainer's own saving that give the same result at every save."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


class TokenizerCache:
    """Writing a tokenizer takes longer than the rest of an adapter's save, and it seldom changes."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._settings: object = None

    def save(self, tokenizer: Any, write: Callable[[str], object], folder: Path) -> None:
        settings = [len(tokenizer), tokenizer.chat_template, str(tokenizer.special_tokens_map), tokenizer.padding_side]
        if settings != self._settings:
            before = set(folder.rglob("*"))
            write(str(folder))
            self.files, self._settings = read_files(folder, set(folder.rglob("*")) - before), settings


class VocabularyCache:
    """At every save, PEFT asks the Hub for the base model's config, and saves the embeddings if they were resized."""

    def __init__(self) -> None:
        self._base_sizes: dict[str, int] = {}

    def must_compare(self, config: Any, ask_hub: Callable[..., bool | None], base: str, file: str) -> bool | None:
        """Answers PEFT's question whether the Hub has that config. After False, PEFT takes the size as unchanged."""
        size = getattr(config, "vocab_size", None)
        if size and self._base_sizes.get(base) == size:
            return False
        exists = ask_hub(base, file)
        if size and exists and base not in self._base_sizes:
            self._base_sizes[base] = type(config).from_pretrained(base).vocab_size
        return exists


def read_files(folder: Path, paths: set[Path]) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths) if path.is_file()}
