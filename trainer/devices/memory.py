"""Refuses a run that cannot fit in this machine's memory. Needs no TensorFlow.

Linux grants more memory than it has, and then kills the process with no error to catch. An
accelerator reports that it is full, so its own memory is not estimated here.

A run's least need is the sum of the model, the reader and, on a CPU, an estimate of the activations
of one part of a step. On a CPU the model takes 12 bytes per parameter and replica with Muon, and 16
with AdamW; on an accelerator's host it takes 4. The reader takes 400 bytes per token of a batch.
"""

import contextlib
import os
from pathlib import Path

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import size
from tokenloom.trainer.runs.plan import RunPlan

# A container's limit, under versions 2 and 1 of cgroups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_READER_BYTES_PER_TOKEN = 400  # the reader holds about 20 batches, each of five 32-bit tensors


def machine_memory() -> int:
    """Return the bytes that are installed, or the container's limit if that is lower."""
    amounts = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):  # without a limit, the file says "max"
            amounts.append(int(Path(path).read_text()))
    return min(amounts)


def check_memory(plan: RunPlan, seq_len: int, cpu_replicas: int, activations: int = 0) -> None:
    """Refuse a run whose least needs exceed the machine's memory, and name the largest of them.

    `cpu_replicas` is 0 on accelerators, where the weights only pass through the host.
    `activations` is the bytes that one replica on a CPU needs for one part of a step.
    """
    parameters = plan.config.parameters
    copies = 4 if plan.optimizer == "adamw" else 3  # weights, gradients and the optimizer's state
    needs = [
        (
            4 * parameters * max(copies * cpu_replicas, 1),
            f"a model of {parameters:,} parameters"
            + f" on {cpu_replicas} CPU devices" * (cpu_replicas > 1),
            "Choose a smaller model, as with a lower --width or fewer --layers.",
        ),
        (
            _READER_BYTES_PER_TOKEN * plan.batch_size * seq_len,
            f"batches of {plan.batch_size:,} rows of {seq_len:,} tokens",
            "Use a smaller --batch-size.",
        ),
        (
            activations * cpu_replicas,
            "the activations of a step",
            "Use --recompute, a larger --accumulate, a smaller model or shorter rows.",
        ),
    ]
    total, memory = sum(need[0] for need in needs), machine_memory()
    if total > memory:
        _, largest, advice = max(needs)
        raise TokenloomError(
            f"this run needs at least {size(total)} of memory, mostly for {largest}, "
            f"and this machine has {size(memory)}.",
            advice=advice,
        )
