"""Tokenizing as Beam jobs usually do it: usual_beam_job.py CORPUS TOKENIZER OUT.

An element is a document, and a record is a `tf.train.Example`. There is no dedup, shuffle or
packing. The runner keeps its default of one worker.
"""

import json
import sys
from collections.abc import Iterator

import apache_beam as beam
import tensorflow as tf
from apache_beam.options.pipeline_options import PipelineOptions
from tokenizers import Tokenizer


class ToExample(beam.DoFn):
    def __init__(self, tokenizer_path: str) -> None:
        self._tokenizer_path = tokenizer_path

    def setup(self) -> None:
        self._tokenizer = Tokenizer.from_file(self._tokenizer_path)
        self._end_of_text = self._tokenizer.token_to_id("<|endoftext|>")

    def process(self, line: str) -> Iterator[bytes]:
        ids = [*self._tokenizer.encode(json.loads(line)["text"]).ids, self._end_of_text]
        features = {"input_ids": tf.train.Feature(int64_list=tf.train.Int64List(value=ids))}
        yield tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


def main(corpus: str, tokenizer: str, out: str) -> None:
    # By name, because DirectRunner would download Prism.
    with beam.Pipeline(runner="FnApiRunner", options=PipelineOptions([])) as root:
        (
            root
            | beam.io.ReadFromText(f"{corpus}/*.jsonl")
            | beam.ParDo(ToExample(tokenizer))
            | beam.io.WriteToTFRecord(f"{out}/part", file_name_suffix=".tfrecord")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
