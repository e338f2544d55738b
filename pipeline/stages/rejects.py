"""The files in rejects/: a line of JSON for each dropped record."""

from collections.abc import Iterable

import orjson
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from tokenloom.pipeline.job import Job

DUPLICATE = "duplicate"

SCHEMA = pa.schema(
    [
        ("source", pa.dictionary(pa.int32(), pa.string())),
        ("line", pa.int64()),
        ("reason", pa.string()),
        ("detail", pa.string()),
        ("first_source", pa.dictionary(pa.int32(), pa.string())),
        ("first_line", pa.int64()),
    ]
)

# The fields of SCHEMA. The last two name the document that this one repeats, or are "" and 0.
Reject = tuple[str, int, str, str, str, int]


def write_rejects(job: Job, rejects: Iterable[Reject]) -> list[str]:
    """The name of the file, or nothing if there are no rejects."""
    data = bytearray()
    for source, line, reason, detail, first_source, first_line in rejects:
        entry: dict[str, object] = {"source": source, "line": line, "reason": reason}
        if detail:
            entry["detail"] = detail
        if first_source:
            entry["duplicate_of"] = {"source": first_source, "line": first_line}
        data += orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
    if not data:
        return []
    name = f"rejects/{job.number}-{xxh3_64_hexdigest(data)}.jsonl"
    job.storage.write(name, memoryview(data))
    return [name]
