"""requirements.py PYPROJECT WHEEL_MODULE: write pipeline.txt and trainer.txt, for pip.

The trainer's list is what its image adds to the pipeline's. This runs before anything is installed,
so it reads the names that workers do without from the source of pipeline/runners/dataflow/wheel.py.
"""

import ast
import re
import sys
import tomllib
from pathlib import Path

_EXTRAS = ("aws", "dask", "dataflow", "documents", "gcp", "kafka")


def main(pyproject: str, wheel_module: str) -> None:
    project = tomllib.loads(Path(pyproject).read_text(encoding="utf-8"))["project"]
    extras = {line for extra in _EXTRAS for line in project["optional-dependencies"][extra]}
    # With safetensors, `export` works, and `train` gets as far as saying what it lacks.
    for_training = _constant(wheel_module, "_FOR_TRAINING") - {"safetensors"}
    lists = {"pipeline": [], "trainer": ["tensorboard"]}
    for line in [*project["dependencies"], *extras]:
        name = re.split(r"[^\w.-]", line)[0]
        lists["trainer" if name in for_training else "pipeline"].append(line)
    for image, lines in lists.items():
        Path(f"{image}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


def _constant(module: str, name: str) -> set[str]:
    for node in ast.parse(Path(module).read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.literal_eval(node.value)
    sys.exit(f"{module} does not define {name}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
