"""Masking of e-mail and IP addresses. Every pattern is bounded, so it takes linear time."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any

import regex

from tokenloom.pipeline.text.normalization import normalize
from tokenloom.pipeline.text.shingles import UNSPACED

# Letters of scripts without spaces are left out, or an address would take its sentence with it.
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{''.join(UNSPACED.values())}\p{{Hangul}}]]"
_LOCAL_PART = regex.compile(rf"(?rV1)[{_LETTER}0-9_][{_LETTER}0-9_.%+'\-]{{0,63}}")
_DOMAIN = regex.compile(rf"(?V1)@(?:[{_LETTER}0-9\-]{{1,63}}\.){{1,8}}{_LETTER}{{2,24}}")
_IP = re.compile(
    r"(?<![0-9A-Za-z_])(?<![0-9A-Za-z_]\.)(?:"
    r"(?:[0-9A-Fa-f]{0,4}:){2,7}(?:(?:[0-9]{1,3}\.){3}[0-9]{1,3}|[0-9A-Fa-f]{1,4}|(?<=::))"
    r"|(?:[0-9]{1,3}\.){3}[0-9]{1,3}"
    r")(?![0-9A-Za-z_]|\.[0-9])"
)
_MAY_HOLD_IP = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.|:[0-9A-Fa-f]{0,4}:")
_ROUTED = re.compile(r"[2-3fF][0-9A-Fa-f]{3}:")  # How global, private and link-local IPv6 begin.


def mask_email(text: str) -> str:
    if "@" not in text:
        return text
    pieces, done = [], 0
    for domain in _DOMAIN.finditer(text):
        if local := _LOCAL_PART.match(text, done, domain.start()):  # It matches backwards.
            pieces += [text[done : local.start()], "<EMAIL>"]
            done = domain.end()
    return "".join([*pieces, text[done:]])


def mask_ip(text: str) -> str:
    return _IP.sub(_masked_if_address, text) if _MAY_HOLD_IP.search(text) else text


def _masked_if_address(match: re.Match[str]) -> str:
    found = match[0]
    try:
        ipaddress.ip_address(found)
    except ValueError:
        before, colon, last = found.rpartition(":")  # A log may have 10:15:10.0.0.1.
        return before + colon + mask_ip(last) if colon else found
    # `x[1::2]` and `face::add` have the form of an IPv6 address too.
    plausible = "." in found or (_ROUTED.match(found) and any(map(str.isdigit, found)))
    return "<IP>" if plausible else found


MASKS = {"email": mask_email, "ip": mask_ip}


def as_cleaned(text: str, settings: Mapping[str, Any]) -> str:
    """Mask a text as a dataset's settings do. Normalizing is first: it can bring out an address."""
    if form := settings.get("normalize"):
        text = normalize(form, text)
    for kind, mask in MASKS.items():
        if kind in settings.get("mask", ()):
            text = mask(text)
    return text
