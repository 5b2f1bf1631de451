"""Recognising credentials by their names and their forms, so that none is written to a file."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from meshsweep.errors import InputError

HIDDEN = "(hidden)"

# Not within a longer name or a path. A shell's default, as in ${A:-hf_...}, counts.
_START = r"(?<![\w/])(?<!\w-)"
_HAS_DIGIT_OR_CAPITAL = r"(?=[a-z]*[A-Z0-9])"
_FORMS = re.compile(
    "|".join(
        [
            rf"{_START}(?:hf_|api_org_|gh[pousr]_)(?:{_HAS_DIGIT_OR_CAPITAL}[A-Za-z0-9]{{16,}}|[a-z]{{30,}})(?![\w.])",
            rf"{_START}(?:github_pat_|glpat-|nvapi-|wandb_v1_|xox[abeprs]-|AIza|pypi-AgE)[\w-]{{16,}}",
            rf"{_START}sk-(?:\w+-){{0,2}}\w{{20}}[\w-]*",
            r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----",
            # A login in an address. An image's `name:tag@sha256:` is none.
            r"(?<=://)(?:[^/\s:@]*:[^/\s@${][^/\s@]*|[\w-]{20,})(?=@(?!sha256:))",
            r"(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks|webhook\.office\.com|hc-ping\.com)/[\w/@-]{8,}",
            r"(?:api\.telegram\.org/bot\d+:|/bot/v2/hook/|[?&](?i:sig|signature|x-amz-signature)=)[\w%+-]{8,}",
            r"(?:\bBearer|(?i:authorization): *\w+) +(?=[\w.~+/-]*\d)[\w.~+/-]{12,}",
            r"\bwandb +login\b[^\n;|&]{0,200}? [\"']?[\w-]{32,}",
            r"(?:\bsshpass|(?<= )login\b[^\n;|&]{0,200}?) -p *[\"']?[^\s$\"'-]\S*",
            r"\becho +[\"']?[^\s$\"']+[\"']?(?= *\|[^\n;|&]{0,200}--password-stdin)",
            r"\bcurl\b[^\n;|&]{0,200}? (?:-u|--user) *[\"']?[^\s:]+:[^\s$\"']+",
        ]
    )
)
# NAME=value, --name value, and looser pairs of words. The value is only looked at, since it may hold another setting.
_SETTING = re.compile(
    r"""(?<![\w./-])(?P<name>[\w.-]{1,80})(?:(?P<assigned>=|:[-=])|["']?\]?(?: += +|: *| +))"""
    r"""(?=["']?(?:\$\{\w+:?-)?(?P<value>[^\s"';&|,)}]{1,400}))"""
)
_SURE_NAME = re.compile(
    r"(?:password|passwd|passphrase|secret|(?:api|access|account|private|secret|license)_?key|_pwd"
    r"|(?:^|_)(?:pat|webhook(?:_url)?)|(?:hf|hub|github|gh|gitlab|access|auth|api|session|bearer|bot|wandb)_?token)$"
)
# Trainers have such names for other things too: --eos-token, --input-key.
_LIKELY_NAME = re.compile(r"(?:^|_)(?:token|key|auth|credentials?|pass|cookie)(?:_?\d+)?$|secret|passw")
_NO_SECRET = re.compile(
    r"|[01]|(?i:true|false|none|null|yes|no|on|off)|[$`<>{\[\\?].*|[-+]+(?:[a-z].*)?|(?:~|\.\.?)?/[a-z.][\w./@+:-]*"
    r"|[\w./-]+\.(?:json|pem|txt|ya?ml)"
)
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_LEAST_LENGTH = 16


def referred_variable(value: str) -> str:
    """NAME, if the value is `${NAME}` and nothing more."""
    found = _REFERENCE.fullmatch(value)
    return found[1] if found else ""


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _is_secret_by_name(name: str, value: str, is_assigned: bool = True) -> bool:
    """Where two words only follow each other, as in a message, the second must look random."""
    words = _words(name)
    if _NO_SECRET.fullmatch(value) or re.search(r"(?:^|_)(?:bos|eos|eod|unk|pad|mask|sep|cls)_token$", words):
        return False
    is_random = len(value) >= _LEAST_LENGTH and bool(re.fullmatch(r"(?=.*\d)[\w+/=.~-]+", value))
    is_token_variable = name.isupper() and words.endswith("token") and not value.isdecimal()
    if is_assigned and (_SURE_NAME.search(words) or (is_token_variable and _LIKELY_NAME.search(words))):
        return True
    return is_random and bool(_SURE_NAME.search(words) or _LIKELY_NAME.search(words))


def secret_spans(text: str) -> list[tuple[int, int]]:
    """Where a text, such as a shell command, holds credentials. No two spans overlap."""
    named = (
        found.span("value")
        for found in _SETTING.finditer(text)
        if _is_secret_by_name(found["name"], found["value"], bool(found["assigned"]) or found["name"].startswith("--"))
    )
    spans: list[tuple[int, int]] = []
    for start, end in sorted([*(found.span() for found in _FORMS.finditer(text)), *named]):
        if spans and start < spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans


def is_secret(name: str, value: str) -> bool:
    """Whether a variable or a config's key holds a credential. No shell expands such a value, so `$` is a letter."""
    is_variable = re.fullmatch(r"\$(?:[A-Z_]+|[{(].*)", value)
    return _is_secret_by_name(name, value if is_variable else value.replace("$", "S")) or bool(secret_spans(value))


def without_secrets(line: str, variables: Collection[str] = ()) -> str:
    """Hides the credentials in a log line, with those of this process's environment and the values of `variables`."""
    for start, end in reversed(secret_spans(line)):
        line = f"{line[:start]}{HIDDEN}{line[end:]}"
    for name, value in os.environ.items():
        if len(value) >= 8 and value in line and (name in variables or _is_secret_by_name(name, value)):
            line = line.replace(value, HIDDEN)
    return line


def _texts_in(given: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], str]]:
    if not isinstance(given, Mapping | list | tuple):
        yield keys, str(given)
    elif id(given) not in seen:
        # YAML's aliases can make a small file vast.
        seen.add(id(given))
        if isinstance(given, Mapping):
            for key, value in given.items():
                yield (*keys, ""), str(key)
                yield from _texts_in(value, (*keys, str(key)), seen)
        else:
            # A flag and its value may be two items.
            yield (*keys, ""), " ".join(item for item in given if isinstance(item, str))
            for item in given:
                yield from _texts_in(item, keys, seen)


def refuse_secrets(given: Mapping[str, Any]) -> None:
    """Raises InputError, which names the key and never the value."""
    for keys, text in _texts_in(given, (), set()):
        if is_secret(keys[-1], text):
            before = text[: spans[0][0]][-30:].strip() if (spans := secret_spans(text)) else ""
            raise InputError(
                f"{'.'.join(filter(None, keys))}: {f'what follows {before!r}' if before else 'this'} "
                "looks like a credential, and would be written to files. Export "
                "it in your shell, which jobs inherit; a command can use it as $NAME, and cluster.env as ${NAME}"
            )
