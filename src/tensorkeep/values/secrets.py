"""Keep passwords and tokens out of what is stored about a run."""

import re
from collections.abc import Sequence

REDACTED = "<redacted>"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {
    "password", "passwd", "pwd", "passphrase", "secret", "secrets", "credential", "credentials", "authorization",
    "apikey", "accesstoken", "authtoken", "hftoken", "secretkey", "accesskey",
}  # fmt: skip
_SECRET_KEYS = {
    "api", "access", "secret", "private", "account", "auth", "license", "wandb", "openai", "sas", "hf", "ssh",
}  # fmt: skip
# In machine learning a token is usually a piece of text. After one of these words, `token` is no secret.
_TEXT_TOKENS = {
    "pad", "padding", "bos", "eos", "unk", "unknown", "sep", "cls", "class", "mask", "start", "end", "stop", "special",
    "image", "img", "video", "audio", "vision", "patch", "placeholder", "initializer", "blank", "delimiter", "prefix",
    "per", "max", "min", "num", "n", "next", "first", "last", "new", "each", "eot", "eod", "sos", "lang", "language",
    "register", "reg", "dist", "distillation", "null", "modifier", "think", "boi", "eoi", "task", "query", "one",
}  # fmt: skip
_SERVICES = {"db", "database", "sql", "mysql", "pg", "postgres", "redis", "mongo", "smtp", "ftp", "proxy", "user"}
_JOINED = re.compile(r"password|passwd|apikey|apitoken|wandbkey|webhook|connectionstring")
_KEY_IN_URL = re.compile(r"(?<=[?&]key=)[^&#\s]+")
_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
# A name that a value follows, as in `--name value`, `name=value`, `name: value` or `"name":value`.
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,80}) +|([\w.-]{1,80})["']?(?:=|: |(?<=["']):))""")
_VALUE = re.compile(r"""["][^"]*"|'[^']*'|(?:Bearer |Basic )?[^&;\s]*""")
# The tokens of Hugging Face, GitHub, GitLab, OpenAI and AWS are known by how they begin.
_BY_SHAPE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{30,}|A[KS]IA[A-Z0-9]{16})"
)


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or words[-1] in ("file", "path", "dir", "name"):
        return False
    if _SECRET_WORDS.intersection(words) or words in (["auth"], ["pass"], ["sig"]) or words[-1] == "signature":
        return True
    if _JOINED.search("".join(words)):
        return True
    # The remaining words mean a secret or not depending on the word before them: `db_pass`, but `forward_pass`.
    last = words[-1]
    before_last = words[-2] if len(words) > 1 else None
    if last == "pass":
        return before_last in _SERVICES
    if last in ("keys", "tokens"):
        return before_last in _SECRET_KEYS
    if last == "token":
        return before_last not in _TEXT_TOKENS
    if "key" in words[1:]:
        before_key = words[words.index("key", 1) - 1]
        return before_key in _SECRET_KEYS
    return False


def redact_text(text: str) -> str:
    """Hide the secrets in URLs and in `name=value` pairs, and tokens that are known by their form."""
    text = _IN_URL.sub(lambda user: user[0] if user[0] == "git@" else f"{REDACTED}@", text)
    text = _KEY_IN_URL.sub(REDACTED, text)
    # Going backwards keeps the positions of the earlier matches valid.
    for name in reversed(list(_NAME.finditer(text))):
        if not is_secret_name(name[1] or name[2]):
            continue
        value = _VALUE.match(text, name.end())
        if value:
            text = text[: value.start()] + REDACTED + text[value.end() :]
    return _BY_SHAPE.sub(REDACTED, text)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Hide the secrets in a command line, where a value may be the argument after its option."""
    redacted = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        follows_secret_option = before.startswith("-") and "=" not in before and is_secret_name(before)
        if follows_secret_option and not argument.startswith("--"):
            redacted.append(REDACTED)
        elif equals and re.fullmatch(r"[\w.+~-]+", name) and is_secret_name(name):
            redacted.append(f"{name}={REDACTED}")
        else:
            redacted.append(redact_text(argument))
    return redacted
