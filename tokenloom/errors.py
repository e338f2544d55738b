"""The error that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class TokenloomError(Exception):
    """A fault that the user can mend. The message names the place, the cause and the way on."""


class Busy(TokenloomError):
    """Another job holds the lock. The same command can succeed once that job has ended."""


class Diverged(TokenloomError):
    """Training met a number that is not finite."""


def check_format(path: object, found: int, known: int) -> None:
    """Refuse a file that a later tokenloom wrote."""
    if found > known:
        raise TokenloomError(
            f"{path} has format {found}, and this tokenloom reads up to {known}. Upgrade tokenloom."
        )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    by_letters = {squashed(name): name for name in known}
    close = get_close_matches(squashed(word), by_letters, n=1)
    return f" Did you mean {by_letters[close[0]]}?" if close else ""


def squashed(word: str) -> str:
    """Without what people spell in several ways: letter case, dashes and underscores."""
    return word.lower().replace("-", "").replace("_", "")


def listed(words: Iterable[str], last: str = "and") -> str:
    """Join words as a sentence would: "a, b and c"."""
    *rest, final = list(words) or ["none"]
    return f"{', '.join(rest)} {last} {final}" if rest else final
