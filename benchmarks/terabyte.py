"""1 TB on Dataflow, on paper: rates measured on a small corpus, and serial steps at full count.

The input is 100,000 JSON Lines objects on gs://, with GPT-2's tokenizer, rows of 1,024 and exact
dedup. Nothing here runs at that size, and nothing leaves this machine.

The real stages run on 100 MB, with the scratch layout of gs:// on a local disk. The steps that one
process does alone run on forged input of the full counts. These are CPU times on a busy 2-core
x86-64 machine:

- Read, Merge and Write do 68, 58 and 39 MB/s a core. With near dedup, on 25 MB, Read and Match do
  14 MB/s.
- A slice takes 0.32 ms and pickles to 550 B. A request takes 1.3 ms in the client, without TLS.
- A document has 2.38 kB of text, and a token 2.71 B. Scratch (compressed, written twice), shards
  and index take 101%, 77% and 1.0% of the text.
- Making and sending the tasks (21 MB) takes 3 s and 0.3 GB, and loading them in each worker process
  1 s and 0.3 GB.
- Plan gathers 109 MB, in 17 s and 0.7 GB. Commit gathers 120 MB, in 6 s and 0.8 GB.
- Opening the dataset takes 3 s and 0.7 GB, also with a lookup of 1 MB of new documents in local
  indexes. Opening it, importing TensorFlow and reading the batch of step 200,000 takes 10 s and
  1.6 GB.

These are assumed, with the bucket and the workers in one region:

- A request takes 30 ms, 1,000 names of a listing take 0.2 s, and a core moves 50 MB/s.
- Dataflow costs $0.056 a core-hour, with 3.75 GB a core at $0.003557 a GB-hour, and $0.011 a GB
  shuffled.
- Cloud Storage costs $0.02 a GB-month, $0.005 for 1,000 writes and $0.0004 for 1,000 reads, as at
  https://cloud.google.com/storage/pricing-examples.

So on paper there are 100,000 tasks, 15,703 buckets, 2.8 million blocks and a commit of 34 MB. Exact
dedup has 14 million slices, where 1.6 billion would be needed without Merge. It sends 8 GB through
Beam's shuffles, and makes 15 million reads and 0.5 million writes. Near dedup has 23 million
slices, 15 GB, 24 million reads and 0.6 million writes. With 32 requests at a time, but for
listings, the serial steps that wait for the bucket are:

- listing the inputs: 100 requests, 20 s
- probing them, were all just over 16 MB: 60,000 requests, 75 s
- drawing the sample for `--tokenizer train:N`: 113,000 requests, 2.5 min
- deleting the scratch and sweeping: 348,000 requests, 9 min
- checking the shards' sizes before training: 20 requests, 3 s

                                              exact dedup                near dedup
scratch                                       1.0 TB in 347,000 files    1.4 TB in 488,000 files
core-hours: stages, requests, transfer        17, 16, 24                 37, 23, 30
on 64 cores, without the serial steps         54 min                     85 min
$: workers, requests, shuffle, day's scratch  3.99, 8.58, 0.09, 0.67     6.25, 12.65, 0.16, 0.95
"""

import argparse
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import corpus
from estimate import sample, serial
from estimate.sample import Sample
from estimate.serial import Forged
from measuring import machine, verdict

from tokenloom.pipeline.stages.plan import _buckets
from tokenloom.pipeline.stages.spill import DOCUMENT_WEIGHT
from tokenloom.pipeline.storage.base import WORK
from tokenloom.pipeline.storage.bucket import PARALLEL_REQUESTS
from tokenloom.pipeline.text.vocabulary import SAMPLE_BYTES

FILES, FILE_BYTES = 100_000, 10**7
TEXT_BYTES = FILES * FILE_BYTES

# Assumptions, which the docstring above explains.
CORES = 64
ROUND_TRIP, PAGE = 0.03, 0.2  # seconds for a request, and for 1,000 names of a listing
BYTES_PER_SECOND = 50e6  # to or from one core
CORE_HOUR = 0.056 + 3.75 * 0.003557  # dollars, with its memory
SHUFFLED_GB, STORED_GB_MONTH, WRITE, READ = 0.011, 0.02, 0.005e-3, 0.0004e-3

SERIAL_SECONDS, SERIAL_BYTES = 60, 2e9  # for one step: about half the memory of a core


@dataclass(frozen=True)
class Estimate:
    slices: int
    reads: int
    writes: int
    scratch_files: int
    scratch_bytes: float
    shuffle_bytes: float
    stage_hours: float
    request_hours: float
    transfer_hours: float

    @property
    def hours(self) -> float:
        return self.stage_hours + self.request_hours + self.transfer_hours

    @property
    def dollars(self) -> dict[str, float]:
        return {
            "workers": self.hours * CORE_HOUR,
            "requests": self.reads * READ + self.writes * WRITE,
            "shuffle": self.shuffle_bytes / 1e9 * SHUFFLED_GB,
            "a day of scratch": self.scratch_bytes / 1e9 * STORED_GB_MONTH / 30,
        }


def work_out(small: Sample, forged: Forged, request: float) -> Estimate:
    scale, buckets = TEXT_BYTES / small.text_bytes, forged.buckets
    routes = [(forged.tasks, buckets)]  # how many spills go to how many buckets
    if is_near := small.job.settings.dedup == "near":  # at worst, every bucket gets matches
        bands = _buckets(round(4 * DOCUMENT_WEIGHT * small.documents * scale))
        routes += [(forged.tasks, bands), (bands, buckets)]
    slices = sum(spills * math.isqrt(n) + math.isqrt(n) * n for spills, n in routes)
    spills, merged = (sum(counts) for counts in zip(*routes, strict=True))
    # A task also leaves drops and a receipt, a merge a receipt, and so does a bucket.
    scratch_files = spills + 2 * forged.tasks + 2 * merged + buckets
    writes = scratch_files + forged.tasks + 3 * buckets  # rejects, shards and indexes
    # Beside slices and inputs: a file's checksum or a missing receipt, and a spill's keys.
    reads = slices + FILES + writes + spills + merged + forged.tasks
    # A slice brings along about 32 kB of its neighbours' rows.
    moved = TEXT_BYTES + (small.sizes.total() + small.sizes[WORK]) * scale + slices * (32 << 10)
    passing = 2 * is_near * math.isqrt(buckets) * buckets  # two more shuffles, on the way to Write
    return Estimate(
        slices=slices,
        reads=reads,
        writes=writes,
        scratch_files=scratch_files,
        scratch_bytes=small.sizes[WORK] * scale,
        shuffle_bytes=(slices + passing) * small.slice_bytes,
        stage_hours=(sum(small.seconds.values()) * scale + slices * small.slice_seconds) / 3600,
        # Slices are fetched side by side. Other requests wait for their answers.
        request_hours=((reads + writes) * request + (reads + writes - slices) * ROUND_TRIP) / 3600,
        transfer_hours=moved / BYTES_PER_SECOND / 3600,
    )


def size(count: float) -> str:
    unit = min(int(math.log10(count)) // 3, 4)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    head = list(head)
    print(f"\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def show_rates(exact: Sample, near: Sample, request: float) -> None:
    def rate(small: Sample, *stages: str) -> str:
        return f"{small.text_bytes / sum(small.seconds[s] for s in stages) / 1e6:.0f} MB/s"

    def share(*folders: str) -> str:
        return f"{sum(exact.sizes[folder] for folder in folders) / exact.text_bytes:.1%}"

    tokens = sum(shard.tokens for shard in exact.commit.shards)
    rows = {
        "Read, Merge, Write": ", ".join(rate(exact, s) for s in ("read", "merge", "write")),
        "Read and Match with near dedup": rate(near, "read", "match"),
        "a slice: CPU, pickled size": f"{exact.slice_seconds * 1e3:.2f} ms, {exact.slice_bytes} B",
        "a request: CPU in the client": f"{request * 1e3:.1f} ms",
        "text per document, per token": f"{size(exact.text_bytes / exact.documents)}, "
        f"{size(exact.text_bytes / tokens)}",
        "scratch, shards, index, as shares of the text": ", ".join(
            (share(WORK), share("train", "val"), share("index"))
        ),
    }
    table((f"measured on {size(exact.text_bytes)}", "per core"), rows.items())


def show_job(exact: Sample, forged: Forged, estimates: list[Estimate]) -> None:
    scale = TEXT_BYTES / exact.text_bytes
    documents = exact.documents * scale
    tokens = sum(shard.tokens for shard in exact.commit.shards) * scale
    shards, index = (
        (exact.sizes["train"] + exact.sizes["val"]) * scale,
        exact.sizes["index"] * scale,
    )
    rows = {
        "documents, tokens": f"{documents / 1e6:.0f} million, {tokens / 1e9:.0f} billion",
        "read tasks": f"{forged.tasks:,}",
        "buckets, each a shard": f"{forged.buckets:,}, of {size(shards / forged.buckets)}",
        "shards, index": f"{size(shards)}, {size(index)}",
        "keeping them": f"${(shards + index) / 1e9 * STORED_GB_MONTH:.0f} a month",
        "blocks": f"{forged.steps['open'].result:,}",
        "the commit's JSON": size(forged.sizes["commit"]),
        "the tasks, as each worker loads them": size(forged.sizes["parcel"]),
        "all that Plan gathers, and Commit": ", ".join(
            size(forged.sizes[name]) for name in ("reads", "tallies")
        ),
    }
    table(("1 TB", ""), rows.items())

    def column(job: Estimate) -> dict[str, str]:
        files = round(job.scratch_files, -3)
        return {
            "slices": f"{job.slices / 1e6:.0f} million",
            "through Beam's shuffles": size(job.shuffle_bytes),
            "scratch on `gs://`": f"{size(job.scratch_bytes)} in {files:,} files",
            "reads, writes": f"{job.reads / 1e6:.0f} million, {job.writes / 1e6:.1f} million",
            "core-hours: stages + requests + transfer": f"{job.stage_hours:.0f} + "
            f"{job.request_hours:.0f} + {job.transfer_hours:.0f}",
            f"on {CORES} cores": f"{job.hours / CORES * 60:.0f} min",
            " + ".join(job.dollars): " + ".join(f"${d:.2f}" for d in job.dollars.values()),
            "cost": f"${sum(job.dollars.values()):.0f}",
        }

    first, second = map(column, estimates)
    table(("", "exact dedup", "near dedup"), ((k, first[k], second[k]) for k in first))


def show_serial(exact: Sample, forged: Forged, job: Estimate, request: float) -> None:
    names = {
        "launch": "make and send the tasks",
        "load": "load them, in each worker",
        "plan": "Plan",
        "commit": "Commit",
        "open": "open the dataset",
        "find": "open it, and look up 1 MB of new documents",
        "read": "open it, import TensorFlow and read the batch of step 200,000",
    }
    rows: list[tuple[str, ...]] = []
    for name, (seconds, peak, _) in forged.steps.items():
        met = seconds < SERIAL_SECONDS and peak < SERIAL_BYTES
        rows.append((names[name], f"{seconds:.0f} s", size(peak), verdict(met)))
    target = f"under {SERIAL_SECONDS} s and {size(SERIAL_BYTES)}"
    table(("in one process, at full count", "CPU", "peak memory", target), rows)

    each = max(request, ROUND_TRIP / PARALLEL_REQUESTS)
    sampled = SAMPLE_BYTES * exact.documents // exact.text_bytes
    listed = job.writes  # all that was written: scratch, and then the rest in the sweep
    waits = {  # requests side by side, and names that are listed
        "list the inputs": (0, FILES),
        "probe them, were all just over 16 MB": (TEXT_BYTES >> 24, 0),
        "sample for `--tokenizer train:N`": (forged.tasks + sampled, 0),
        "delete the scratch and sweep, after the commit": (job.scratch_files, listed),
        "check the shards' sizes, before training": (0, forged.buckets),
    }
    rows = [
        (
            name,
            f"{round(count + names // 1000, -1):,}",
            f"{count * each + names / 1000 * PAGE:.0f} s",
        )
        for name, (count, names) in waits.items()
    ]
    table(("in one process, on paper", "requests", "time"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    files = corpus.files_of(parser.parse_args().corpus)
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        exact = sample.take(files, Path(name, "exact"), "exact")
        near = sample.take(files[::4], Path(name, "near"), "near")
        request = sample.request_seconds()
        show_rates(exact, near, request)
        forged = serial.measure(exact, Path(name), FILES, FILE_BYTES)
    estimates = [work_out(small, forged, request) for small in (exact, near)]
    show_job(exact, forged, estimates)
    show_serial(exact, forged, estimates[0], request)


if __name__ == "__main__":
    main()
