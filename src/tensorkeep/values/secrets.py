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
# In this field a token is usually a piece of text.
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
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w.-]{1,80}) +|([\w.-]{1,80})["']?(?:=|: |(?<=["']):))""")
_VALUE = re.compile(r"""["][^"]*"|'[^']*'|(?:Bearer |Basic )?[^&;\s]*""")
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
    if len(words) > 1 and words[-1] in ("pass", "keys", "tokens"):  # these are secrets only by what comes before
        return words[-2] in (_SERVICES if words[-1] == "pass" else _SECRET_KEYS)
    if words[-1] == "token":
        return len(words) == 1 or words[-2] not in _TEXT_TOKENS
    return "key" in words[1:] and words[words.index("key", 1) - 1] in _SECRET_KEYS


def redact_text(text: str) -> str:
    """Secrets in URLs, in `name=value` pairs, and those that their issuers give a known shape."""
    text = _IN_URL.sub(lambda user: user[0] if user[0] == "git@" else f"{REDACTED}@", text)
    text = _KEY_IN_URL.sub(REDACTED, text)
    for name in reversed(list(_NAME.finditer(text))):
        if is_secret_name(name[1] or name[2]) and (value := _VALUE.match(text, name.end())):
            text = text[: value.start()] + REDACTED + text[value.end() :]
    return _BY_SHAPE.sub(REDACTED, text)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    redacted = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_secret_name(before) and not argument.startswith("--"):
            redacted.append(REDACTED)
        elif equals and re.fullmatch(r"[\w.+~-]+", name) and is_secret_name(name):
            redacted.append(f"{name}={REDACTED}")
        else:
            redacted.append(redact_text(argument))
    return redacted
