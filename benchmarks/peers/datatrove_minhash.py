"""datatrove's four MinHash stages: datatrove_minhash.py CORPUS OUT WORKERS.

The shingles and bands are tokenloom's: runs of 5 words, and 14 bands of 12 hashes. The last stage
writes the kept documents as plain JSON Lines. Nothing is tokenized.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(corpus: str, out: str, workers: str) -> None:
    config, count = minhash.MinhashConfig(5, num_buckets=14, hashes_per_bucket=12), int(workers)
    reader = JsonlReader(corpus, glob_pattern="*.jsonl", recursive=False)
    signatures, pairs, removals = (f"{out}/{name}" for name in ("signatures", "pairs", "removals"))
    writer = JsonlWriter(f"{out}/kept", compression=None)
    stages = [
        ([reader, minhash.MinhashDedupSignature(signatures, config)], count),
        ([minhash.MinhashDedupBuckets(signatures, pairs, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(pairs, removals, config)], 1),
        ([reader, minhash.MinhashDedupFilter(removals), writer], count),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{out}/logs/{number}"
        LocalPipelineExecutor(steps, tasks, min(count, tasks), logging_dir=logs).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
