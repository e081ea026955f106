"""Keeps secrets out of trials, logs and exports.

Arguments are stored to be used again, so they lose only what looks like a secret. What a program prints is
only read, so there a variable's value is shown only if it is known to be harmless.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

REDACTED = "REDACTED"
MASK = "***"
_SHORTEST = 6  # masking `1` or `true` everywhere would only garble the log
_SHORTEST_UNKNOWN = 8  # a shorter value of an unknown variable is masked only where it follows its name

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|COOKIE|WEBHOOK)S?(_|$)"
    r"|(^|[_.])(PASS|PAT|AUTH|AUTHORIZATION|JWT|DSN)(_|$)|_PWD?$",
    re.I,
)
_KEY_NAME = re.compile(r"(^|_)KEY(_|$)", re.I)
_NETWORK_LIBRARIES = ("NCCL_", "FI_", "OFI_", "UCX_", "PMI", "OMPI_")  # their *_KEY variables are settings
# This is narrower than the pattern for variables, since "token" in a flag usually means a token of text.
_SECRET_FLAG = re.compile(
    r"((?<!json)(?<!text)(?<!label)(?<!input)(?<!sort)-key|-?apikey|--token|-pwd|-dsn|-auth|-cookie)$"
    r"|(-(hf|hub|api|auth|access|bearer|session|wandb|slack|github|bot|ngc)-token)$"
    r"|secret|passw|passphrase|credential|webhook"
)
# The keys of well-known services, and a secret that follows its name inside a longer word.
_SERVICE_KEY = re.compile(
    r"\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}|\b(?:nvapi-|wandb_v1_|github_pat_|glpat-|xox[abp]-|sk-)[\w-]{20,}"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=Authorization: Basic )[\w+/=]+"
)
_NAMED_SECRET = re.compile(r"(?:token|key|sig|signature|secret|password|pwd)=([^&\s]+)", re.I)

_URL_IN_TEXT = re.compile(r"""\b[a-zA-Z][\w+]{0,20}://[^\s"\\]*[^\s"\\',)}\]]""")
_LONGEST_URL = 4096
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]{0,20})://")
_FILE_SCHEMES = ("file", "s3", "gs", "hf", "msc", "docker")  # an `@` in their paths is ordinary
_QUERY_VALUE = re.compile(r"[?&][\w.-]+=([^&#\s]{4,})")
# A run of letters and digits that no person would type as a name, or a UUID.
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?:[A-Za-z0-9]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")

# The variables whose values may be shown, unless the name or the value looks like a secret.
_HARMLESS_NAME = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|NVTE|NVIDIA|UB|GLOO|TORCH|PYTORCH|TORCHELASTIC|TORCHINDUCTOR|TRITON|PET|OMP|MKL"
    r"|FI|OFI|UCX|PMI|PMIX|OMPI|SLURM|SLURMD|CONDA|LC|XDG|AUTOTUNE)_\w+|PYTHON\w+"
    r"|USER|LOGNAME|HOST|HOSTNAME|MASTER_ADDR|LANG|LANGUAGE|TERM|TZ|WANDB_MODE|PATH|LD_LIBRARY_PATH"
)
_NUMBER = re.compile(r"[-+]?[\d_]+(\.\d*)*([eE][-+]?\d+)?")
_PATH = re.compile(r"(~|\.\.?)?/[\w./:@+ ~-]*")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|auto", re.I)
# A variable that the program set for itself, which it prints as `NAME=value` or `'NAME': 'value'`.
_PRINTED_VARIABLE = re.compile(r"""\b([A-Z][A-Z0-9_]{2,60})(?:=['"]?|['"]: ['"])([^\s'"\\]+)""")


def is_secret_flag(name: str) -> bool:
    return bool(_SECRET_FLAG.search(name))


def redact_argument(word: str) -> str:
    """Returns the argument with a marker in place of each part that looks like a secret."""
    return _masked(word, _secret_spans(word), REDACTED)


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a trial, which needs no secrets and might log them."""
    return {
        name: value
        for name, value in env.items()
        if not _is_secret_variable(name, value) and not any(_url_spans(value))
    }


class Redactor:
    """Masks the secrets of `env` and of a command's `arguments` in text."""

    def __init__(self, env: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        assigned = [word.split("=", 1) for word in arguments if re.match(r"[\w.+]+=", word)]  # `env A=b`
        variables = [*env.items(), *assigned]
        secrets = [value for name, value in variables if _is_secret_variable(name, value)]
        secrets += _values_of_secret_flags(arguments)
        for word in (*env.values(), *arguments):
            secrets += _secrets_in(word)
        self._secrets = [form for form in _printed_forms(secrets) if len(form) >= _SHORTEST]

        unknown = {name: value for name, value in env.items() if not _is_harmless(name, value)}
        # Such a value is probably the key of a service that we have never heard of.
        self._random = _as_whole_words(v for v in unknown.values() if _is_random(v) and "/" not in v)
        # A value that the script passes as an argument, such as a data type, is a setting.
        settings = {part for word in arguments for part in (word, *word.split("=", 1))}
        settings |= {value for name, value in env.items() if name not in unknown}
        hidden = [v for v in unknown.values() if v not in settings and not v.lstrip().startswith("--")]
        self._unknown = _as_whole_words(f for f in _printed_forms(hidden) if len(f) >= _SHORTEST_UNKNOWN)
        self._beside_names = [
            (name, re.compile(rf"""(\b{re.escape(name)}\\?['"]?\s*[=:,]\s*\\?['"]?){_any_of(forms)}"""))
            for name, value in unknown.items()
            if (forms := _printed_forms([value]))
        ]

    def __call__(self, text: str, marker: str = MASK) -> str:
        """Masks only likely secrets, since the text is read again, as arguments and JSON are."""
        for secret in self._secrets:
            text = text.replace(secret, marker)
        text = self._random.sub(marker, text)
        if "://" in text:
            text = _URL_IN_TEXT.sub(lambda url: _masked(url[0], _url_spans(url[0]), marker), text)
        return _SERVICE_KEY.sub(marker, text)

    def printed(self, text: str) -> str:
        """Masks a program's output, including each variable's value that is not known to be harmless."""
        for name, pattern in self._beside_names:
            if name in text:
                text = pattern.sub(rf"\g<1>{MASK}", text)
        text = self(self._unknown.sub(MASK, text))
        found = _PRINTED_VARIABLE.finditer(text)
        return _masked(text, (one.span(2) for one in found if _is_secret_variable(one[1], one[2])), MASK)


def _is_secret_variable(name: str, value: str) -> bool:
    if "TOKENS" in name.upper() and _NUMBER.fullmatch(value):  # a count, as in TRAIN_TOKENS
        return False
    if name.upper().endswith("PWD") and os.path.isdir(value):  # noqa: PTH112 (it never raises)
        return False
    is_key = _KEY_NAME.search(name) and not name.startswith(_NETWORK_LIBRARIES)
    return bool(is_key or _SECRET_NAME.search(name))


def _is_harmless(name: str, value: str) -> bool:
    if _is_secret_variable(name, value):
        return False
    if _PATH.fullmatch(value) and "://" not in value:
        # A key in base64 can start with a slash too.
        return os.path.exists("/".join(value.split("/")[:2])) or not _is_random(value)  # noqa: PTH110
    return bool(_HARMLESS_NAME.fullmatch(name) or _NUMBER.fullmatch(value) or _SWITCH.fullmatch(value))


def _is_random(text: str) -> bool:
    """A name such as `Llama3Tokenizer16` splits into a few words and numbers, and random text into many."""
    return any(
        len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > len(run) / 3.5 for run in _RANDOM.findall(text)
    )


def _values_of_secret_flags(arguments: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--"):
            if equals and is_secret_flag(flag.replace("_", "-")):
                yield value
        elif before.startswith("--") and "=" not in before and is_secret_flag(before.replace("_", "-")):
            yield word


def _secrets_in(word: str) -> Iterator[str]:
    """Finds the secret parts of a word, which a program may also print alone."""
    yield from _NAMED_SECRET.findall(word)
    for start, end in _url_spans(word):
        secret = word[start:end]
        if word[end : end + 1] == "@":  # a login, whose user's name is no secret by itself
            secret = secret.split(":", 1)[-1]
        elif word[start - 1 : start] == "=" and len(secret) < 2 * _SHORTEST:  # it may be `format=parquet`
            continue
        yield from (secret, unquote(secret))


def _secret_spans(word: str) -> Iterator[tuple[int, int]]:
    yield from _url_spans(word)
    yield from (found.span() for found in _SERVICE_KEY.finditer(word))
    yield from (found.span(1) for found in _NAMED_SECRET.finditer(word))


def _url_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields each URL's login, the values in its query, and its path if that is itself a key."""
    for scheme in _SCHEME.finditer(text):
        start, names_files = scheme.end(), scheme[1].lower() in _FILE_SCHEMES
        if login := _login(text[start : start + _LONGEST_URL], names_files):
            yield start, start + len(login)
            start += len(login) + 1
        url = re.split(r"\s|://", text[start : start + _LONGEST_URL], maxsplit=1)[0]
        yield from (found.span(1) for found in _QUERY_VALUE.finditer(text, start, start + len(url)))
        host, _, path = url.partition("?")[0].partition("/")
        if path and not names_files and ("hook" in f"{host}/{path}".lower() or _RANDOM.search(path)):
            yield start + len(host) + 1, start + len(host) + 1 + len(path)


def _login(rest: str, names_files: bool) -> str:
    """Reads what follows `://`. A password may hold any character, so the login ends at the last `@`."""
    if re.match(r"[^\s/]*:(?!\d{1,5}\s)", rest):  # `user:`, and not a port at the end of a URL
        return rest.partition("\n")[0].rpartition("@")[0]
    token = re.split(r"\s", rest, maxsplit=1)[0].rpartition("@")[0]
    return "" if names_files and "/" in token else token


def _masked(text: str, spans: Iterable[tuple[int, int]], marker: str) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], marker]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _printed_forms(values: Iterable[str]) -> list[str]:
    """Returns each value whole, by line, and as Python, JSON and a shell quote it, longest first."""
    forms: set[str] = set()
    for value in values:
        for text in (value, *value.splitlines()):
            forms |= {text, repr(text)[1:-1], repr(f'"{text}')[2:-1], json.dumps(text)[1:-1]}
            forms.add(text.replace("'", r"'\''"))
            forms |= {shlex.quote(f" {text}")[2:-1], re.sub(r'([$`"\\])', r"\\\1", text)}
    return sorted((form for form in forms if form.strip()), key=len, reverse=True)


def _any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts)) or '(?!)'})"


def _as_whole_words(texts: Iterable[str]) -> re.Pattern[str]:
    """Builds a pattern for the values that does not match inside a path, a dotted name or a longer word."""
    return re.compile(rf"(?<![\w/.-]){_any_of(texts)}(?![\w/-]|\.\w)")
