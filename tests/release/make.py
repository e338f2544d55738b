"""Write tests/release/VERSION: a small project of this release, which every later one must open.

    .venv/bin/python tests/release/make.py

Run it as the last step before a release. A folder that has been released is never written again.
"""

import contextlib
import hashlib
import io
import json
import random
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np

import tokenloom
from tokenloom.cli.main import main
from tokenloom.pipeline.augment import endpoint
from tokenloom.pipeline.dataset import commits, dedup_index
from tokenloom.pipeline.dataset.rewrites import Answer
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming.sources import messages
from tokenloom.retraining import ledger

RECIPE = """\
format: 1
out: out
prepare:
  inputs: [text]
  tokenizer: train:280
  seq_len: 32
  val_fraction: 0.2
  id_field: id
  dedup: near
  filter: [mine.py:is_final]
  augment: [typo]
  max_reject_fraction: 0.2
train:
  layers: 1
  heads: 2
  width: 8
  steps: 60
  batch_size: 8
  optimizer: muon
  learning_rate: 0.03
  precision: float32
  log_every: 5
  checkpoint_every: 30
  sample_tokens: 0
retrain:
  min_tokens: 50
  min_val_tokens: 50
  steps: 4
  learning_rate: 0.001
generate:
  prompts: [The weaver]
  max_new_tokens: 4
"""
FILTER = 'def is_final(text):\n    return not text.startswith("Draft")\n'
STOPPED_AT = 30
ONLY_PREPARE = "--set=retrain.min_tokens=1000000"
# Commits and runs store full paths. Linux's name for the current folder is the same on any machine.
HERE = "/proc/self/cwd"
ANCHORED = [f"--set=out={HERE}/out", f"--set=prepare.inputs={HERE}/text"]
SAMPLING = ["--augment=word_swap", "--augment=ngram:p=0.5", "--copies=2", "--seq-len=32"]
SHARING = [
    "--shares=original=1,sampled=2",
    "--layers=1",
    "--heads=2",
    "--width=8",
    "--batch-size=4",
]
LLAMA = ["--architecture=llama", *SHARING[1:], "--sample-tokens=0"]
REWRITE = "rewrite:url=http://127.0.0.1:1/v1,model=mock"  # no server: the answers are kept

WHO = ["The weaver", "A dyer", "The spinner", "Her niece Zoë", "The tailor"]
DOES = ["weaves", "dyes", "spins", "sells", "mends", "folds"]
WHAT = ["red wool", "fine silk", "grey linen", "a warm coat", "the long scarf"]
WHEN = ["at dawn", "in winter", "by the river", "on market day", "all night"]


def document(seed, sentences=2):
    rng = random.Random(seed)
    parts = (WHO, DOES, WHAT, WHEN)
    return " ".join(" ".join(map(rng.choice, parts)) + "." for _ in range(sentences))


def arrive(name, texts, more=""):
    lines = [json.dumps({"id": f"{name}-{n}", "text": text}) for n, text in enumerate(texts)]
    Path(f"text/{name}.jsonl").write_text("\n".join(lines) + "\n" + more)


def command(*words, status=0):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        ended = main(words)
    assert ended == status, f"{words} ended with {ended}"
    return output.buffer.getvalue().decode()


def documents_of(dataset):
    lines = command("inspect", dataset, "--documents").splitlines()
    return sorted(map(json.loads, lines), key=lambda one: (one["id"], one["variant"]))


def rows_of(dataset, split):
    """How many rows the reader gives, and a digest of them that does not depend on their order."""
    rows = []
    for inputs, targets, weights in tokenloom.load_dataset(dataset, batch_size=8, split=split):
        columns = [inputs[name] for name in ("input_ids", "position_ids", "segment_ids")]
        for *values, real in zip(*map(np.asarray, (*columns, targets, weights)), strict=True):
            if real.any():
                rows.append([one[real > 0].tolist() for one in values])
    digest = hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()
    return {"count": len(rows), "sha256": digest}


def losses_of(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {str(line["step"]): line["loss"] for line in lines}


def loss_of(model):
    return json.loads(command("eval", model, "text/1.jsonl", "--json"))["loss"]


def last_logits_of(file):
    import keras

    _ = tokenloom.GPT2, tokenloom.GPT2Classifier, tokenloom.Llama  # which registers them with Keras
    model = keras.models.load_model(file)
    logits = np.asarray(model([model.tokenizer.encode("The weaver dyes")]))
    return logits.ravel()[-3:].tolist()


def _make_project():
    """Four commits: the first model's, one that is promoted, one that is held, and one untried."""
    Path("text").mkdir()
    Path("recipe.yaml").write_text(RECIPE)
    Path("mine.py").write_text(FILTER)
    long = document("long", 12)
    arrive("1", [long, *map(document, range(20))])
    command("run", "recipe.yaml", *ANCHORED)
    command("retrain", "recipe.yaml", *ANCHORED)

    dropped = [document(0), f"{long} Yes.", "Draft: not yet.", ""]
    arrive("2", [*dropped, *map(document, range(20, 24))], more='{"text": "cut sho\n')
    command("retrain", "recipe.yaml", *ANCHORED)
    arrive("3", [random.Random(seed).randbytes(40).hex().upper() for seed in range(3)])
    command("retrain", "recipe.yaml", *ANCHORED, status=3)
    arrive("4", map(document, range(300, 304)))
    command("retrain", "recipe.yaml", *ANCHORED, ONLY_PREPARE)

    tokenloom.GPT2.from_pretrained("out/model").save("model.keras")
    tokenloom.GPT2Classifier.from_pretrained("out/model", 3).save("classifier.keras")
    return long


def _make_sampled():
    """A dataset that keeps the text for `ngram`, and a run that has shares."""
    dataset, run = f"{HERE}/sampled/dataset", f"{HERE}/sampled/run"
    command("prepare", f"{HERE}/text/1.jsonl", "--out", dataset, "--tokenizer=bytes", *SAMPLING)
    command("train", dataset, "--out", run, *SHARING, "--steps=4", "--sample-tokens=0")
    shutil.rmtree(f"{run}/tensorboard", ignore_errors=True)
    return {"rows": rows_of(dataset, "train"), "loss": loss_of(run)}


def add_chats(numbers):
    """Add conversations to a dataset that keeps rewritten questions. A mock rewrites them."""
    pairs = [
        {"prompt": f"Who is {number}?", "completion": document(number, 1)} for number in numbers
    ]
    options = {"chat": True, "tokenizer": "train:280", "seq_len": 48, "val_fraction": 0}
    tokenloom.prepare(pairs, out=f"{HERE}/chat/dataset", augment=REWRITE, **options)


def chat_loss_of(model):
    pair = {"prompt": "Who?", "completion": document(0, 1)}
    return tokenloom.evaluate(model, [pair], chat=True)["loss"]


def _make_chat():
    """Conversations with kept rewrites, a Llama's run on them, and its .keras file."""
    with mock.patch.object(endpoint.Endpoint, "ask", return_value=Answer("And who?", False)):
        add_chats(range(3))
    dataset, run = f"{HERE}/chat/dataset", f"{HERE}/chat/run"
    command("train", dataset, "--out", run, *LLAMA, "--steps=4")
    shutil.rmtree(f"{run}/tensorboard", ignore_errors=True)
    tokenloom.Llama.from_pretrained(run).save("chat/llama.keras")
    logits = last_logits_of("chat/llama.keras")
    return {"rows": rows_of(dataset, "train"), "loss": chat_loss_of(run), "logits": logits}


def add_revised(numbers):
    rows = [{"id": str(number), "text": document(f"revised {number}")} for number in numbers]
    options = {"tokenizer": "bytes", "id_field": "id", "val_fraction": 0, "augment": "ngram"}
    seq_len = 32 if Path("revised").exists() else 16
    return tokenloom.prepare(rows, out=f"{HERE}/revised", seq_len=seq_len, **options)


def _make_revised():
    """A dataset that was rebuilt and then lost a document, and a ledger that forgot its models."""
    add_revised(range(4))
    command("rebuild", f"{HERE}/revised", "--seq-len=32")
    command("remove", f"{HERE}/revised", "--id=1", "--yes")
    state = ledger.RetrainState(released=[[1, 1]])
    ledger.Ledger("forgotten").append(ledger.FORGOT, [[1, 1]], state, format=ledger.FORMAT)
    open_storage("forgotten/retrain").clear_work()
    return rows_of("revised", "train")


def add_signed(numbers):
    """Add documents that end in one line, to a dataset that counts its lines."""
    texts = [f"{document(f'signed {number}', 3)}\nSent from my loom" for number in numbers]
    out, options = f"{HERE}/signed", {"tokenizer": "bytes", "seq_len": 32, "val_fraction": 0}
    tokenloom.prepare(texts=texts, out=out, drop_repeated_lines=True, **options)


@contextlib.contextmanager
def _deriving_early():
    """Three commits make a snapshot and merged runs, where a real dataset needs sixteen."""
    with (
        mock.patch.multiple(dedup_index, FAN_IN=3, _GROWTH=1),
        mock.patch.object(commits, "SNAPSHOT_SIZES", [3]),
    ):
        yield


def _leave_a_stream_s_state():
    """Without the command, which would need a Pub/Sub server and a kill at the right moment."""
    storage = open_storage("stream")
    messages.write_batch(storage, [messages.Message("waiting", b"The loom is still.")])
    messages.Delivered(storage, (), 1).add("ab", [messages.Message("committed", b"It turns.")])
    storage.clear_work()


def _stop_the_run():
    """Leave what a kill just after the first checkpoint would have left."""
    run = Path("out/run")
    shutil.rmtree(max((run / "checkpoints").iterdir()))
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    kept = [line for line in lines if json.loads(line)["step"] <= STOPPED_AT]
    (run / "metrics.jsonl").write_text("".join(kept))
    # These name the machine, and nothing reads them.
    shutil.rmtree(run / "tensorboard", ignore_errors=True)
    for page in run.glob("report*.html"):
        page.unlink()


def make(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        with _deriving_early():
            long = _make_project()
        losses = losses_of("out/run")
        _stop_the_run()
        _leave_a_stream_s_state()
        add_signed(range(2))
        recorded = {
            "long_document": long,
            "summary": json.loads(command("inspect", "out/dataset", "--json")),
            "rows": {split: rows_of("out/dataset", split) for split in ("train", "val")},
            "sampled": _make_sampled(),
            "chat": _make_chat(),
            "revised": _make_revised(),
            "stopped_at": STOPPED_AT,
            "training_losses": losses,
            "losses": {name: loss_of(f"out/{name}") for name in ("run", "model", "current")},
            "first_model_loss": loss_of("out/retrain/models/000001"),
            "logits": {file.name: last_logits_of(file) for file in sorted(Path().glob("*.keras"))},
        }
        Path("recorded.json").write_text(json.dumps(recorded, indent=2) + "\n")
        lines = (json.dumps(one) + "\n" for one in documents_of("out/dataset"))
        Path("documents.jsonl").write_text("".join(lines))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(".", folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    folder.chmod(0o755)  # a temporary folder is private


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(version("tokenloom")))
