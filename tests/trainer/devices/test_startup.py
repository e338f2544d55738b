"""What happens before and while TensorFlow is imported. Each test needs a process of its own."""

import json
import os
import platform
import signal
import subprocess
import sys

import pytest

IMPORT = (
    "from tokenloom.trainer.devices.startup import import_tensorflow; import_tensorflow({!r})"
).format
CATCHING = """
import tokenloom
try:
    tokenloom.{}
except tokenloom.TokenloomError as error:
    print(error)
""".format
# The standard library goes by the platform too, so what we use of it is imported first.
AS_WINDOWS = """
import importlib.metadata, shutil, subprocess, sys
sys.platform, sys.modules["fcntl"] = "win32", None
"""
LAUNCH = "from tokenloom.cli.main import launch; launch()"
NOTE = "I0000 00:00:1.0 7 port.cc:153] oneDNN custom operations are on.\n"
FATAL = "F0000 00:00:1.0 7 tpu_library_init_fns.inc:89] a symbol is not available.\n"


def python(program, *arguments, **variables):
    ours = ("TF_", "TPU_", "KERAS_BACKEND", "NEXT_PLUGGABLE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, env=kept | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os.abort()", -signal.SIGABRT), ("os._exit(127)", 127), ("raise ImportError", 1), ("", 0)],
)
def test_an_import_shows_all_but_its_notes_however_it_ends(tmp_path, ending, status):
    (tmp_path / "tensorflow.py").write_text(
        "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"os.write(2, {(NOTE + FATAL).encode()}); {ending}"
    )
    result = python(IMPORT(None), PYTHONPATH=str(tmp_path))
    assert result.returncode == status
    assert result.stderr.startswith(FATAL)


@pytest.mark.parametrize("tpu", [None, "local", "pod"])
def test_tensorflow_finds_the_variables_of_its_devices_set(tmp_path, tpu):
    (tmp_path / "tensorflow.py").write_text("import json, os; print(json.dumps({**os.environ}))")
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu/__init__.py").touch()
    seen = json.loads(python(IMPORT(tpu), PYTHONPATH=str(tmp_path)).stdout)
    pjrt = {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(tmp_path / "libtpu/libtpu.so"),
    }
    expected = pjrt if tpu == "local" else {"TPU_LOAD_LIBRARY": "0"}
    assert {name: seen[name] for name in (*pjrt, "TPU_LOAD_LIBRARY") if name in seen} == expected
    assert (seen["TF_FORCE_GPU_ALLOW_GROWTH"], seen["KERAS_BACKEND"]) == ("true", "tensorflow")


def test_a_tpu_that_fails_during_the_import_is_explained(data, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('no topology')")
    words = "train", data, "--out", tmp_path / "run", "--tpu=local"
    result = python(LAUNCH, *words, PYTHONPATH=str(tmp_path))
    assert result.stderr.startswith('error: the TPU "local" did not start: no topology\n')


def test_windows_is_refused_in_one_line():
    line = "tokenloom does not run on Windows itself: install it under WSL 2.\n"
    result = python(AS_WINDOWS + LAUNCH, "prepare", "notes.txt", "--out=dataset")
    assert (result.returncode, result.stderr) == (1, f"error: {line}")
    for name in ("prepare", "GPT2"):
        assert python(AS_WINDOWS + CATCHING(name)).stdout == line


def test_another_keras_backend_is_refused_in_one_line(data, tmp_path):
    line = "Keras's backend is 'jax', and tokenloom needs KERAS_BACKEND=tensorflow.\n"
    result = python(LAUNCH, "train", data, "--out", tmp_path / "run", KERAS_BACKEND="jax")
    assert (result.returncode, result.stderr) == (1, f"error: {line}")
    assert python(CATCHING("GPT2"), KERAS_BACKEND="jax").stdout == line


def test_keras_that_has_started_on_another_backend_is_refused(monkeypatch):
    import keras

    from tokenloom import TokenloomError
    from tokenloom.trainer.devices.startup import import_tensorflow

    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(TokenloomError, match="backend is 'torch'"):
        import_tensorflow()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_what_the_compiler_frees_in_pieces_goes_back_to_the_system():
    program = """
import time, psutil
from tokenloom.trainer.devices import startup

startup.retain_freed_memory(10**8)
pieces = [b"x" * size for _ in range(2000) for size in (100_000, 1000)]
del pieces[::2]  # the small ones stay, so no end of the heap is free
resident = lambda: psutil.Process().memory_info().rss
assert resident() > 200e6
with startup.returning_freed_memory(10**8):
    while resident() > 150e6:
        time.sleep(0.05)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
