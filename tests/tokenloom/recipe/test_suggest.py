import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.recipe.load import load_recipe
from tokenloom.recipe.suggest.sample import Sampler


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(count, words="the loom weaves a thread of wool"):
    return [f"{number} {words}." for number in range(count)]


@pytest.mark.slow
def test_run_takes_the_recipe_for_a_few_sentences(command):
    Path("a.txt").write_text("The loom weaves a thread of wool. It is blue.\n")
    Path("b.txt").write_text("Wool comes from sheep.\n")
    assert command("init", ".").out.endswith("Next: tokenloom run recipe.yaml\n")
    assert "Exported the model to out/model" in command("run", "recipe.yaml").out


def test_more_text_gets_a_larger_vocabulary_and_model_and_no_remedies(command, write_jsonl):
    chosen = []
    for count in (50, 400, 5000, 15_000, 30_000, 600_000):
        command("init", write_jsonl(Path(f"{count}.jsonl"), lines(count)), "--out", f"{count}.yaml")
        recipe = load_recipe(f"{count}.yaml")
        chosen.append((recipe.prepare.tokenizer, recipe.train.shape.width, recipe.train.shares))
    assert chosen == [
        ("bytes", 64, "edited=40,sampled=60"),
        ("train:512", 64, "edited=40,sampled=60"),
        ("train:1024", 96, "original=15,edited=45,sampled=40"),
        ("train:2048", 128, "original=20,edited=45,sampled=35"),
        ("train:2048", 128, None),
        ("train:8192", 256, None),
    ]
    assert recipe.prepare.seq_len == 32  # the documents are short


def test_scarce_text_gets_enough_copies_of_both_kinds_in_any_script(command, write_jsonl):
    command("init", write_jsonl(Path("a.jsonl"), lines(400, "станок ткёт шерстяную нить")))
    prepare = load_recipe("recipe.yaml").prepare
    names = [spec.partition(":")[0] for spec in prepare.augment]
    assert names == ["sentence_shuffle", "word_delete", "word_swap", "noise", "ngram"]
    assert (
        prepare.augment[-1] == "ngram:order=7,discount=0.95,p=0.6" and 200 < prepare.copies <= 300
    )


@pytest.mark.parametrize("count", [50, 30_000])
def test_what_stands_commented_out_is_valid(command, write_jsonl, count):
    command("init", write_jsonl(Path("a.jsonl"), lines(count)))
    text = Path("recipe.yaml").read_text()
    _, _, file, *words = shlex.split(text.splitlines()[-1].removeprefix("#"))
    tuned = load_recipe(file, words[1::2])
    assert (tuned.train.init, tuned.prepare.tokenizer, tuned.out) == ("gpt2", "gpt2", "out-gpt2")
    assert (tuned.prepare.augment, tuned.train.token_noise) == ((), 0)
    Path(file).write_text(re.sub(r"(?m)^( *)# ( *[a-z_]+:)", r"\1\2", text))
    recipe = load_recipe(file)
    assert (recipe.prepare.dedup, recipe.train.eval_every) == ("near", 100)
    assert "\nretrain:\n  min_tokens" in Path(file).read_text()


@pytest.mark.parametrize("file", ["r.yaml", "../far away/#r.yaml"])
def test_the_recipe_names_the_same_files_whatever_they_are_called(command, monkeypatch, file):
    os.mkdir("[here]")
    monkeypatch.chdir("[here]")
    names = [
        "a: b",
        "a:b",
        "#c",
        "'d\"",
        "null",
        "[e]",
        "~f",
        "g\nh",
        "*",
        "日本",
        "i\udce9",
        "- j ",
    ]
    for number, name in enumerate([*names, "k1.txt", "k2.txt"]):
        Path(name).write_text(f"text {number}")
    inputs = [*(f"./{name}" for name in names), "k*.txt"]
    command("init", *inputs, "--out", file)
    found = [
        [os.path.realpath(source.path) for source in list_inputs(items).files]
        for items in (inputs, load_recipe(file).inputs)
    ]
    assert found[0] == found[1] and len(found[0]) == 14


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.csv", "id,title,Post\n1,A loom,It weaves a thread of wool all day.\n", "Post"),
        ("a.jsonl", '{"n":1,"url":"http://a/very/long/one","doc":{"ja":"織機"}}\n', "doc.ja"),
    ],
)
def test_the_one_column_of_prose_is_chosen_and_named(command, name, content, field):
    Path(name).write_text(content, encoding="utf-8")
    assert f"Chose text_field: {field}," in command("init", name).out
    assert load_recipe("recipe.yaml").prepare.text_field == field


def test_the_prompt_is_cut_between_words(command):
    Path("a.txt").write_text("These equivalences hold.")
    command("init", "a.txt")
    assert load_recipe("recipe.yaml").prompts == ["These"]


def test_two_columns_of_prose_are_left_to_the_user(command):
    Path("a.csv").write_text("ask,reply\nWhat is a loom?,It weaves wool.\n")
    advice = command("init", "a.csv", status=1).err
    assert not os.listdir(".")[1:]
    command("init", "a.csv", *shlex.split(advice[advice.index("--template") : -2]))
    assert load_recipe("recipe.yaml").prepare.template == "{ask}\\n{reply}"


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "user", "content": "Why?"},
                {"role": "assistant", "content": "So."},
            ]
        },
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        {"instruction": "Why?", "input": "", "output": "Since a reply has far more prose in it."},
        {"prompt": "Why?", "completion": "So."},
        {"user": "Why?", "assistant": "So."},
        {"chat_messages": [{"sender": "human", "text": "Why?"}, {"sender": "bot", "text": "So."}]},
    ],
)
def test_conversations_are_recognised(command, record):
    Path("a.jsonl").write_text(f"{json.dumps(record)}\n" * 3)
    assert "Chose chat: true" in command("init", "a.jsonl").out
    recipe = load_recipe("recipe.yaml")
    assert (recipe.prepare.chat, recipe.prepare.text_field) == (True, None)
    assert (recipe.generate.chat, recipe.prompts) == (True, ["Why?"])
    assert "--set gguf=out-smollm2/assistant.gguf" in Path("recipe.yaml").read_text()


def test_the_first_message_of_a_list_is_not_taken_for_the_text(command):
    turns = [{"role": "user", "text": "Why is that?"}, {"role": "bot", "text": "It is so."}]
    Path("a.jsonl").write_text(json.dumps({"n": 1, "turns": turns}) + "\n")
    assert "add --chat --text-field turns." in command("init", "a.jsonl", status=1).err
    command("init", "a.jsonl", "--chat", "--text-field", "turns")


@pytest.mark.parametrize(("field", "status"), [("content", 1), ("text", 0)])
def test_a_log_of_single_messages_is_not_silently_plain_text(command, field, status):
    Path("a.csv").write_text(f"chat,role,{field}\n1,user,Why is that?\n1,assistant,It is so.\n")
    assert "one message in each record" in command("init", "a.csv", status=status).err
    assert not command("init", "a.csv", "--text-field", field, "--out", "b.yaml").err


def test_where_no_record_can_be_read_the_cause_comes_first(command):
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": "Ann", "content": "Hi"}]}))
    said = command("init", "a.jsonl", "--chat", status=1).err
    assert 'has the role "Ann"' in said.splitlines()[0]


def test_one_file_is_cut_so_that_some_can_be_held_out(command):
    Path("a.txt").write_text("\n".join(lines(20)))
    command("init", "a.txt")
    assert load_recipe("recipe.yaml").prepare.document == "line"


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_the_amount_of_text_is_estimated_from_the_start_of_a_file(name):
    texts = [os.urandom(250).hex() for _ in range(16_000)]
    records = [{"text": text, "other": text[::-1]} for text in texts]
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), name)
    else:
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
        Path(name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    with Sampler(list_inputs([name])) as sampler:
        sample = sampler.take(ReadSettings())
    assert len(sample.texts) < len(texts) / 2
    assert sample.text_bytes == pytest.approx(8_000_000, rel=0.1)


def test_nothing_is_replaced_and_nothing_is_written_for_no_text(command):
    os.mkdir("empty")
    Path("blank.txt").write_text("\n")
    assert "holds no file to read" in command("init", "empty", status=1).err
    assert "has no document" in command("init", "blank.txt", status=1).err
    assert "ends in .yaml" in command("init", "blank.txt", "--out", "model", status=1).err
    assert not Path("recipe.yaml").exists()
    Path("recipe.yaml").write_text("mine")
    assert "exists already" in command("init", "recipe.yaml", status=1).err
    assert Path("recipe.yaml").read_text() == "mine"


def test_an_endless_generator_is_sampled_without_beam_or_tensorflow():
    Path("own.py").write_text("def texts():\n    while True:\n        yield 'a thread ' * 999\n")
    code = (
        "import sys; from tokenloom.cli.main import main; main(['init', 'own.py:texts']);"
        "assert not {'apache_beam', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    recipe = load_recipe("recipe.yaml")
    assert (recipe.inputs, recipe.prepare.augment) == ([os.path.abspath("own.py:texts")], ())
