"""Getting the original documents' text back from a shard's tokens."""

import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, product

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokenloom.pipeline.dataset import Manifest
from tokenloom.pipeline.dataset.contents import Contents
from tokenloom.pipeline.text.chat import ROLES, USER, Refused, Turn, encoder_of, text_of
from tokenloom.pipeline.text.tokenizer import Tokenizer


def texts_of(
    contents: Contents, entries: pa.Table, manifest: Manifest, tokenizer: Tokenizer
) -> Iterator[tuple[str, bool]]:
    """Yield each entry's text, and whether its hash shows it to be the text that was read."""
    pairs = zip(contents.ids(manifest, entries), entries["hash"].to_pylist(), strict=True)
    for ids, hash in pairs:
        if manifest.is_chat:
            readings = map(text_of, _conversations_in(ids, tokenizer))
            found = next((one for one in readings if xxh3_128_digest(one.encode()) == hash), None)
            yield found or tokenizer.decode(ids), found is not None
        elif (quick := tokenizer.decode_quickly(ids)) and xxh3_128_digest(quick) == hash:
            yield quick.decode(), True
        else:
            yield (text := tokenizer.decode(ids)), xxh3_128_digest(text.encode()) == hash


def _conversations_in(ids: NDArray[np.integer], tokenizer: Tokenizer) -> Iterator[list[Turn]]:
    """Yield the conversations that the template may have made these tokens of.

    There are two if it writes a system's turn of its own where the conversation has none.
    """
    encoder, joints = encoder_of(tokenizer), _joints(tokenizer)
    text = "".join(
        "".join(map(encoder.stand_ins.__getitem__, run))
        if is_special
        else tokenizer.decode(list(run))
        for is_special, run in groupby(ids.tolist(), encoder.stand_ins.__contains__)
    )
    for first in ROLES:
        if not (start := re.match(joints.get(("", first), "(?!)"), text)):
            continue
        turns, role, at = [], first, start.end()
        while role:
            after = {to: pattern for (of, to), pattern in joints.items() if of == role}
            either = "|".join(f"(?P<_{to}>{pattern})" for to, pattern in after.items())
            if not (joint := re.compile(either or "(?!)").search(text, at)):
                break
            turns.append(Turn(role, text[at : joint.start()]))
            role, at = str(joint.lastgroup)[1:], joint.end()
        yield turns


@lru_cache(maxsize=1)
def _joints(tokenizer: Tokenizer) -> dict[tuple[str, str], str]:
    """Find what the template writes between two roles' turns, as patterns. "" is either end."""
    found = {}
    for one, other, lead in product(("", *ROLES), (*ROLES, ""), ([Turn(USER, "x")], [])):
        if (one, other) in found or not (one or other) or (lead and not one):
            continue
        turns = [*lead, *(Turn(r, mark) for r, mark in ((one, "\ue000"), (other, "\ue001")) if r)]
        with contextlib.suppress(Refused):
            text = encoder_of(tokenizer).unmarked(turns)
            between = text.rpartition("\ue000")[2].partition("\ue001")[0]
            if all(turn.content in text for turn in turns):
                found[one, other] = re.escape(between) + r"\Z" * (not other)
    return found
