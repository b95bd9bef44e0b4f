"""Recognise passwords, keys and tokens in a tree, so that a config is stored without them and nothing prints them.

A secret is known by the name that it stands under, or by its form. Every pattern takes linear time, since the text may
be a whole data set, or come from a stranger's file.
"""

import base64
import contextlib
import enum
import functools
import os
import re
from collections.abc import Iterator

import msgspec

from tensorkeep.errors import UsageWarning
from tensorkeep.format.tree import MAX_DEPTH, Array, Entries, Items, KeyPath, Node, State, Text, key_text, path_text
from tensorkeep.messages import bullet_lines

REDACTED = "<redacted>"

_MOST_SETTINGS = 1000
"""A larger container holds data, such as a vocabulary, in which `password` is a word like any other."""
_SKIMMED_ITEMS, _SKIMMED_CHARACTERS, _SHORT_TEXT = 100, 30_000, 200
_SHORTEST_KNOWN = 12
_NEVER_SECRET = (Array, float, bool, type(None))


def redacted(node: Node) -> Node:
    """The tree with a placeholder for each secret. It keeps its shape and its arrays."""
    return _Redaction().node(node, (), ())


def redacted_text(text: str) -> str:
    return _Redaction().text(text, "")


def paths_of_secrets(node: Node) -> list[KeyPath]:
    """Where the tree has secrets. Of large data only the start is looked at, since a training waits for this."""
    redaction = _Redaction(skims=True)
    redaction.node(node, (), ())
    return redaction.found


def secrets_warning(paths: list[KeyPath]) -> list[Warning]:
    """The warning for saved values that are secrets, in a list that is empty if there are none."""
    if not paths:
        return []
    return [
        UsageWarning(
            "These look like secrets. A saved value is stored exactly, so whoever gets the checkpoint can read them:"
            f"{bullet_lines(dict.fromkeys(map(path_text, paths)))}\n"
            "Keep them out of what is saved. Settings can go into config=, which is stored without its secrets."
        )
    ]


# By name


class _Secrecy(enum.IntEnum):
    """What a name says of its value."""

    NEVER = 0
    IF_RANDOM = 1
    """`judge_key` may be a secret, but `image_key` names a column."""
    UNLESS_WORD = 2
    """`acme_token` may be a secret, but `answer_token` is a piece of text."""
    ALWAYS = 3


_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {
    "passwd", "pwd", "passphrase", "secret", "secrets", "credential", "credentials", "creds", "authorization",
    "accesstoken", "authtoken", "hftoken", "secretkey", "accesskey", "privatekey",
}  # fmt: skip
_SECRET_ENDINGS = {"auth", "cookie", "cookies", "jwt", "bearer", "sessionid"}
_JOINED = re.compile(r"password|passwd|apikey|apitoken|wandbkey|webhook|connectionstring")
_ABOUT_A_SECRET = {"file", "path", "dir", "name", "type", "mode", "method", "length", "env", "var"}
_CONTAINERS = {"options", "config", "cfg", "kwargs", "args", "settings"}
# After one of these, a key, a token or a pass is a secret.
_SERVICES = {
    "api", "access", "secret", "private", "account", "auth", "oauth", "license", "sas", "ssh", "gpg", "signing", "app",
    "encryption", "subscription", "client", "service", "session", "refresh", "bearer", "bot", "admin", "master",
    "deploy", "security", "storage", "aws", "azure", "gcp", "gcs", "google", "minio", "hf", "huggingface", "hub",
    "wandb", "comet", "neptune", "mlflow", "clearml", "kaggle", "openai", "anthropic", "claude", "gemini", "cohere",
    "mistral", "groq", "together", "deepseek", "openrouter", "replicate", "github", "gh", "gitlab", "git", "slack",
    "discord", "telegram", "vault", "pypi", "db", "database", "sql", "mysql", "pg", "postgres", "redis", "mongo",
    "smtp", "ftp", "proxy",
}  # fmt: skip
# After one of these, a token is a piece of text, and a key is one for looking things up.
_PLAIN = {
    "pad", "padding", "bos", "eos", "unk", "unknown", "sep", "cls", "class", "mask", "start", "end", "stop", "special",
    "image", "img", "video", "audio", "vision", "patch", "placeholder", "initializer", "blank", "delimiter", "prefix",
    "per", "max", "min", "num", "n", "next", "first", "last", "new", "each", "eot", "eod", "sos", "lang", "language",
    "register", "reg", "dist", "distillation", "null", "modifier", "think", "boi", "eoi", "task", "query", "one",
    "target", "source", "trigger", "answer", "label", "instance", "concept", "prompt", "suffix", "separator", "text",
    "control", "unique", "input", "output", "positive", "negative", "cache", "sort", "partition", "public", "rng",
    "seed", "hash",
}  # fmt: skip
_WORD = re.compile(r"(?s).{0,3}|[A-Z]?[a-z]{1,11}([_-][a-z]{1,11})?|[-+.\d]{1,7}|[<\[(▁Ġ #].*|[\W_]+|[^\x00-\x7f]+")
_RANDOM = re.compile(r"(?=.{0,30}\d)(?=.{0,30}[A-Za-z])([\w-]{0,12}[-_])?([A-Za-z0-9+/]{16}|\w{8}(-\w{4}){3}-)")
_NO_SECRET = re.compile(r"(?i)|true|false|none|null|<redacted>|(bearer |[\w.-]{1,80}:)?\$\{[\w.:]{1,100}\}")
"""A switch, or what stands in for a secret."""


@functools.lru_cache(4096)
def _secrecy(name: str, group: str = "") -> _Secrecy:
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or words[-1] in _ABOUT_A_SECRET:
        return _Secrecy.NEVER
    last = words[-1]
    if _SECRET_WORDS.intersection(words) or last in _SECRET_ENDINGS or _JOINED.search("".join(words)):
        return _Secrecy.ALWAYS
    if "key" in words[1:]:  # Words may follow, as in `access_key_id`.
        words = words[: words.index("key", 1) + 1]
    # The other words mean a secret or not depending on the word before them: `db_pass`, but `forward_pass`.
    qualifiers = [word for word in words[:-1] or map(str.lower, _WORDS.findall(group)) if word not in _CONTAINERS]
    qualifier = qualifiers[-1] if qualifiers else None
    if words[-1] in ("key", "keys", "token", "tokens", "pass", "pw", "pat", "hook") and qualifier in _SERVICES:
        return _Secrecy.UNLESS_WORD if last in ("keys", "tokens") and len(words) == 1 else _Secrecy.ALWAYS
    if last == "token" and qualifier in _PLAIN:
        return _Secrecy.IF_RANDOM if len(words) == 1 or qualifier in ("source", "target") else _Secrecy.NEVER
    if words in (["token"], ["pass"], ["sig"], ["user", "pass"]):
        return _Secrecy.ALWAYS
    if words == ["login"]:
        return _Secrecy.IF_RANDOM
    if last in ("token", "signature"):
        return _Secrecy.UNLESS_WORD
    return _Secrecy.IF_RANDOM if last in ("key", "keys", "tokens") and qualifier not in _PLAIN else _Secrecy.NEVER


def _secrecy_under(names: KeyPath) -> _Secrecy:
    """A group such as `token` may hold a whole model's settings, but one called `secrets` holds nothing else."""
    if any(name.lower() in ("secrets", "credentials") for name in names):
        return _Secrecy.ALWAYS
    outer, group, name = (text[-100:] for text in ("", "", "", *names)[-3:])
    return max(_secrecy(name, group), _secrecy(group, outer))


def _secrecy_after(argument: str, text: str) -> _Secrecy:
    """After a bare word such as `token` may come another, as in a list of columns."""
    if argument in ("-u", "--user") and ":" in text:
        return _Secrecy.ALWAYS
    return min(_secrecy(argument), _Secrecy.UNLESS_WORD) if argument.islower() else _secrecy(argument)


def _is_secret(secrecy: _Secrecy, text: str) -> bool:
    if not secrecy or _NO_SECRET.fullmatch(text):
        return False
    if secrecy == _Secrecy.IF_RANDOM:
        return _RANDOM.match(text) is not None
    return secrecy == _Secrecy.ALWAYS or not _WORD.fullmatch(text)


# By form

_SHAPES = re.compile(
    r"""(?sx)
    -----BEGIN\ [A-Z ]{0,30}PRIVATE\ KEY.*?(?:-----END\ [A-Z ]{1,50}-----|\Z)
    | \b(?: (?:hf|api_org|gsk|r8|npm)_[A-Za-z0-9]{30,} | (?:gh[pousr]|github_pat|wandb_v1)_\w{30,} | glpat-[\w-]{20,}
      | (?:sk|xai|nvapi|pplx)-[\w-]{30,} | pypi-AgE[\w-]{30,} | [sr]k_(?:live|test)_\w{16,} | A[KS]IA[A-Z0-9]{16}
      | AIza[\w-]{30,} | ya29\.[\w-]{20,} | xox[a-z]-[\w-]{10,} | xapp-\d-[\w-]{10,} | dapi[0-9a-f]{32} )
    | (?<![\w-])eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*  # A JSON web token.
    | (?<!\d)\d{8,10}:AA[\w-]{30,}  # A Telegram bot's.
    | (?<=\bBearer\ )(?![a-z]{1,12}\b)[\w.~+/=-]+
    | (?<![^\s"'=])(?!mailto:)[\w.-]+:[^\s@:/]+(?=@(?!sha\d)[\w-]{1,63}[.:/(]\w)  # A login before a host.
    | (?:(?<=\s-u\ )|(?<=--user[ =]))[\w.@-]+:[^\s/]\S*
    """
)
_URL = re.compile(r"""(?<=://)(?:(?!://)[^\s"])+""")
_HOOK = re.compile(
    r"(?:(?:web)?hooks?\.[^/]+|hc-ping\.com|api\.telegram\.org|maker\.ifttt\.com)/"
    r"|[^?]{1,200}?/(?:webhook(?:s|b2)?/|hooks?/(?=[A-Za-z0-9-]{20}))"
)
"""Whoever has the rest of such a URL can post to it."""
_PORT = re.compile(r"[^:]*:(\d{1,5}|\$?\{.*)")
_DOMAIN = re.compile(r"[a-z][\w.-]{0,200}\.[a-z]{2,}([:/]|$)")
# A name that a value follows, as in `--name value`, `name=value`, `name: value` or `"name":value`.
_NAME = re.compile(
    r"""(?x) (?<![\w.-]) (?: (--[\w.-]{1,80})\ +(?!--)
    | ([\w.-]{1,80}) (?:\\{0,7}["'])? (?: \ ?=(?!=)\ ? | :\  | (?<=["']): )
    | ([A-Za-z]{1,40}[_-][\w-]{1,40}):(?=\w)  # One word before a colon may as well be a scheme or a label.
    | (login)\ + )"""
)
_VALUE = re.compile(r"""b?"[^"]*"|b?'[^']*'|\\{1,7}"[^"]*"|\[[^][]*]|(?:Bearer |Basic |Token )?[^&;\s]*""")
_IN_QUERY = {"key": _Secrecy.ALWAYS, "code": _Secrecy.IF_RANDOM}
_COOKIES = re.compile(r"""["'][^"']*["']|[^"'\n]*""")
_ARGUMENT = re.compile(r"[\w.+~-]{1,80}")


def _url_without_secrets(match: re.Match[str]) -> str:
    """`match` is what follows the scheme."""
    rest = match[0]
    login, at, host = rest.partition("/")[0].rpartition("@")
    # A password may hold a slash. The text before that is then no host and port.
    if at:
        is_cut_short = ":" in login and not ("." in host or ":" in host or host == "localhost")
    else:
        # A web address may well have an `@` in its path, but rarely one before a domain.
        is_web = match.string.endswith(("http://", "https://"), 0, match.start())
        may_be_path = is_web and _PORT.fullmatch(host) and ("." in host or not _DOMAIN.match(rest.rpartition("@")[2]))
        is_cut_short = ":" in host and not host.startswith("[") and not may_be_path
    if is_cut_short:
        login = rest.rpartition("@")[0]
    if login and login != "git" and not _NO_SECRET.fullmatch(login):
        rest = REDACTED + rest[len(login) :]
    hook = _HOOK.match(rest)
    return hook[0] + REDACTED if hook and not _NO_SECRET.fullmatch(rest, hook.end()) else rest


def _without_named_values(text: str, group: str) -> Iterator[str]:
    """The pieces of the text, with a placeholder for each value that follows the name of a secret."""
    done = position = 0
    while match := _NAME.search(text, position):
        name, position = match[match.lastindex or 0], match.end()
        is_in_query = name in _IN_QUERY and text.endswith(("?", "&"), 0, match.start())
        secrecy = _IN_QUERY[name] if is_in_query else _secrecy(name, group)
        if not secrecy:
            continue
        pattern = _COOKIES if name.lower().endswith("cookie") and match[0].endswith(": ") else _VALUE
        start = pattern.match(text, position, position + 200)  # Only a value that is skipped is read to its end.
        if start and _is_secret(secrecy, start[0].rstrip(",)").strip("\\\"'")):
            yield from (text[done:position], REDACTED)
            done = position = (pattern.match(text, position) or start).end()
    yield text[done:]


def _secrets_in_environment() -> list[str]:
    """These are known under any name. A short one might be part of another value by chance, and a path is none."""
    values = [os.environ.get(name, "") for name in list(os.environ) if _secrecy(name) == _Secrecy.ALWAYS]
    return [value for value in values if len(value) >= _SHORTEST_KNOWN and not os.path.isabs(value)]


# In a tree


class _Redaction:
    """`names` are the keys that lead to a node and say what it is. Its `path` has the positions in lists too."""

    def __init__(self, *, skims: bool = False) -> None:
        self._skims = skims
        self._characters_left = _SKIMMED_CHARACTERS
        """How much more of long texts a skim reads."""
        self.found: list[KeyPath] = []

    @functools.cached_property
    def _known(self) -> list[str]:
        return _secrets_in_environment()

    def text(self, text: str, group: str) -> str:
        if len(text) >= _SHORTEST_KNOWN:
            for secret in self._known:
                text = text.replace(secret, REDACTED)
        text = _SHAPES.sub(REDACTED, _URL.sub(_url_without_secrets, text))
        return "".join(_without_named_values(text, group[-100:]))

    def node(self, node: Node, names: KeyPath, path: KeyPath, least: _Secrecy = _Secrecy.NEVER) -> Node:
        """`least` is what the node's neighbours say of it."""
        if len(path) > 4 * MAX_DEPTH:  # Only a damaged file is so deep, and reading it says so.
            return node
        if isinstance(node, State):
            return msgspec.structs.replace(node, state=self.node(node.state, names, path))
        if isinstance(node, Entries):
            return self._packed(node, names, path) if node.kind == "rows" else self._entries(node, names, path)
        if isinstance(node, Items):
            return self._items(node, names, path)
        hidden = self._scalar(node, names, least)
        if hidden is not node:
            self.found.append(path)
        return hidden

    def _scalar(self, node: Node, names: KeyPath, least: _Secrecy) -> Node:
        if type(node) is int:  # Under a name such as `token`, a number is an ID.
            is_password = names and "pass" in names[-1].lower() and _secrecy(names[-1][-100:]) == _Secrecy.ALWAYS
            return REDACTED if is_password else node
        text = _text_of(node)
        if text is None:
            return node
        if self._skims and len(text) > _SHORT_TEXT:
            text = text[: max(self._characters_left, _SHORT_TEXT // 4)]
            self._characters_left -= len(text)
        is_path = isinstance(node, Text) and node.kind.endswith("Path")  # It says where a secret is.
        if not is_path and _is_secret(max(least, _secrecy_under(names)), text):
            return REDACTED
        hidden = self.text(text, names[-1] if names else "")
        if hidden == text:
            return node
        if isinstance(node, Text):
            return REDACTED if node.kind.startswith("byte") else Text(node.kind, hidden)
        return hidden

    def _entries(self, node: Entries, names: KeyPath, path: KeyPath) -> Entries:
        is_data = len(node.keys) > _MOST_SETTINGS
        end = _SKIMMED_ITEMS if is_data and self._skims else None
        keys, values = node.keys[:end], node.values[:end]
        for position, (key, value) in enumerate(zip(keys, values, strict=True)):
            if isinstance(key, str) and "://" in key:
                keys[position] = key = self._key(key, position, path)
            if type(value) in _NEVER_SECRET:
                continue
            name = key_text(key)
            meaning = name
            if name == "value" and "name" in keys:  # Kubernetes lists environment variables so.
                meaning = key_text(values[keys.index("name")])
            values[position] = self.node(value, names if is_data else (*names, meaning), (*path, name))
        return Entries(node.kind, keys, values, node.extra)

    def _key(self, key: str, position: int, path: KeyPath) -> str:
        hidden = self.text(key, "")
        if hidden == key:
            return key
        self.found.append(path)
        return f"{hidden} ({position})"  # Two keys may differ only in their secrets.

    def _items(self, node: Items, names: KeyPath, path: KeyPath) -> Items:
        """A list may be a command line, or names and values in turn."""
        is_data = len(node.items) > _MOST_SETTINGS
        items = node.items[: _SKIMMED_ITEMS if is_data and self._skims else None]
        name = ""
        for position, item in enumerate(items):
            if type(item) in _NEVER_SECRET or (type(item) is int and not name):
                name = ""
                continue
            text, at = _text_of(item) or "", (*path, str(position))
            if text.startswith("--"):
                name = ""
            own_name, equals, value = text.partition("=")
            if equals and _ARGUMENT.fullmatch(own_name) and _is_secret(_secrecy(own_name), value):
                items[position] = f"{own_name}={REDACTED}"  # The value is the whole rest, spaces and all.
                self.found.append(at)
            elif _secrecy(name) and not name.isalpha() and not isinstance(item, (Entries, Items)):
                items[position] = self.node(item, (name,), at, _secrecy_under(names))
            else:
                items[position] = self.node(item, names, at, _secrecy_after(name, text))
            if name.startswith("--") and name.endswith(("keys", "tokens")):  # Such an option takes several values.
                continue
            name = text if items[position] is item and not is_data and _ARGUMENT.fullmatch(text) else ""
        return Items(node.kind, items, node.extra)

    def _packed(self, node: Node, names: KeyPath, path: KeyPath) -> Node:
        """A long sequence is stored as columns. Only their `texts` are the user's, and the rest must stay readable."""
        if isinstance(node, Items):
            return Items(node.kind, [self._packed(item, names, path) for item in node.items], node.extra)
        if not isinstance(node, Entries):
            return node
        is_layout = node.kind == "rows" or "of" in node.keys
        values = [
            self.node(value, names, path)
            if is_layout and key == "texts"
            else self._packed(value, names if is_layout else (*names, key_text(key)), path)
            for key, value in zip(node.keys, node.values, strict=True)
        ]
        return Entries(node.kind, node.keys, values, node.extra)


def _text_of(node: Node) -> str | None:
    if not isinstance(node, Text):
        return node if isinstance(node, str) else None
    if node.kind.startswith("byte"):
        with contextlib.suppress(ValueError):
            return base64.b64decode(node.text).decode("latin-1")
    return node.text if node.kind == "str" or node.kind.endswith("Path") else None
