"""Telling source code from prose, which the cleaners of lines and languages both leave alone."""

import re
from collections.abc import Iterator

# Markdown's fences, and the long strings and comments of source files. A longer row of tildes
# underlines a heading.
_OPENER = re.compile(
    r"(?m)^[ \t]*+(```++(?![^`\n]*+`)|~~~(?!~)|<!--|=pod$|=head1 )"
    + r"|(\"\"\"|\'\'\'|/\*(?<!\S/\*))"
)
_CLOSERS = {"/*": "*/", "<!--": "-->", "=pod": "\n=cut", "=head1 ": "\n=cut"}
PROMPT = re.compile(
    r"(?:\$|>>>|[\w.-]++@[\w.-]++[: ]\S*[$#]) [^\d\s]|# [a-z/.]|(?:PS )?[A-Z]:\\\S*>"
)
CODE_LINE = re.compile(
    r"""(?ax)
      [\#;%{}] | // | --[ ][a-z] | .*[ ](?://|[ ]\#)[ ]                # A comment.
    | </?[a-zA-Z?!][^>]*+>$                                            # A tag.
    | (?:[a-z]++[ ]){0,2}[\w.$\[\]-]++[ ]*+[-+*|:]?=                   # An assignment.
    | (?:[a-z]++[ ]){0,2}[a-zA-Z_][\w.]*+\((?!s\))                     # A call.
    | (?:-[ ])?[a-z_][\w.-]*+:(?:$|[ ]) | "[\w.$-]++"[ ]?:             # A key.
    | \[[\w. "-]++\]$                                                  # A section.
    | \[?(?:\d[\d/.-]*+[T ]|\w{3}[ ]++\d\d?[ ])\d\d:\d\d:\d\d          # A line of a log.
    | import[ ][\w.]++(?:$|[,;]|[ ]as[ ]) | from[ ][\w.]++[ ]import[ ]
    | (?:SELECT|FROM|WHERE|INSERT|UPDATE|CREATE|ORDER|GROUP|JOIN|RUN|COPY)[ ]
    | (?:sudo|apt|apt-get|git|pip|npm|docker|cd|echo)[ ][^,]*+(?<![.:])$ | (?:fi|esac)$
    | .*+(?<=[{}(\[;\\])(?<![a-z];)                                    # An ending.
    """
)


def is_code(line: str) -> bool:
    return bool(PROMPT.match(line) or CODE_LINE.match(line))


def unfenced(text: str) -> Iterator[tuple[int, int]]:
    """Yield the stretches of whole lines between fences. A script has none."""
    if text.startswith("#!"):
        return
    start, at, unclosed = 0, 0, set[str]()
    while opener := _OPENER.search(text, at):
        mark, at = opener[1] or opener[2], opener.end()
        closer = -1 if mark in unclosed else text.find(_CLOSERS.get(mark, mark), at)
        if closer < 0 and not mark.startswith(("`", "=")):
            unclosed.add(mark)  # Searching again for each opener would take quadratic time.
            continue
        yield start, max(start, text.rfind("\n", start, at) + 1)
        if closer < 0:
            return
        start = at = text.find("\n", closer) + 1 or len(text)
    yield start, len(text)
