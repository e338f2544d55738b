"""The tf.distribute strategy that joins the devices, and the way that batches reach them."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import counted, say, warn
from tokenloom.trainer.devices.startup import tpu_failure
from tokenloom.trainer.devices.team import Array, Team
from tokenloom.trainer.devices.topology import Topology, has_nvidia_gpu
from tokenloom.trainer.settings import TrainSettings

_LOST = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


def make_strategy(topology: Topology, settings: TrainSettings) -> tf.distribute.Strategy:
    """Start the devices. Call this before any op, because the first op fixes the set of devices."""
    if settings.debug:
        tf.get_logger().addFilter(_is_not_about_eager_overhead)
    if topology.tpu:
        return _on_tpu(topology.tpu)
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and has_nvidia_gpu():
        warn(
            "this machine has an NVIDIA GPU that TensorFlow cannot use, so it trains on the CPU.\n"
            "For CUDA's libraries, install tokenloom with its gpu extra. "
            "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow lacks."
        )
    if topology.kind == "multi-worker":
        return _on_workers(topology, settings.devices)
    return _Mirrored(_gpus(settings.devices) if gpus else _cpus(settings.devices or 1))


def make_team(strategy: tf.distribute.Strategy, topology: Topology) -> Team:
    """Return a team whose workers talk through the strategy's all-reduce."""
    local = strategy.num_replicas_in_sync // topology.workers

    @tf.function(autograph=False)
    def reduce(value: tf.Tensor) -> tf.Tensor:
        def once_per_worker() -> tf.Tensor:
            replica = tf.distribute.get_replica_context()
            first = replica.replica_id_in_sync_group % local == 0
            return replica.all_reduce("SUM", tf.where(first, value, 0.0))

        return strategy.experimental_local_results(strategy.run(once_per_worker))[0]

    def total(value: Array) -> Array:
        return np.asarray(reduce(tf.constant(value)))

    return Team(topology.workers, topology.rank, total)


class DistributedBatches:
    """An endless dataset whose elements go to this worker's replicas in turn.

    A traced function takes `handles` as its argument, and passes them to `fetch`. If it captured
    the iterator, the reading threads would outlive `close` until the garbage collector ran. If it
    took the iterator itself as an argument, each call would cost a millisecond or two more.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        team: Team,
        read: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    ) -> None:
        """`read` makes the dataset of one worker."""
        replicas = strategy.num_replicas_in_sync
        self._strategy, self._local_replicas = strategy, replicas // team.size
        # tf.distribute adds an iterator of its own for each device. On a CPU that one is autotuned
        # whatever the dataset's options say, and dropping it can block for a minute.
        self._on_cpu = device_kind(strategy) == "CPU"
        if self._on_cpu:
            iterator = iter(read(tf.distribute.InputContext(team.size, team.rank, replicas)))
        else:
            iterator = iter(strategy.distribute_datasets_from_function(read))
        self._spec = tf.type_spec_from_value(iterator)
        self.handles: list[tf.Tensor] = tf.nest.flatten(iterator, expand_composites=True)

    def fetch(self, handles: list[tf.Tensor]) -> Any:
        """Return the next element of every replica, in the form that `strategy.run` takes."""
        iterator = tf.nest.pack_sequence_as(self._spec, handles, expand_composites=True)
        if not self._on_cpu:
            return next(iterator)
        elements = [next(iterator) for _ in range(self._local_replicas)]
        return self._strategy.experimental_distribute_values_from_function(
            lambda replica: elements[replica.replica_id_in_sync_group % len(elements)]
        )

    def close(self) -> None:
        """Release the iterator, with its threads and buffers."""
        self.handles.clear()


@contextlib.contextmanager
def naming_lost_workers() -> Iterator[None]:
    """Turn TensorFlow's errors about a broken connection into one that says how to go on."""
    try:
        yield
    except tf.errors.OpError as error:
        if not isinstance(error, _LOST) and "ollective" not in error.message:
            raise
        raise TokenloomError(
            "contact with another worker was lost.",
            advice="Start all workers again, without --overwrite, "
            "to go on from the newest checkpoint.",
        ) from None


def device_kind(strategy: tf.distribute.Strategy) -> str:
    """Return "CPU", "GPU" or "TPU"."""
    return str(tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type)


def describe(strategy: tf.distribute.Strategy, workers: int) -> str:
    """Return words such as "2 GPU devices (MirroredStrategy)"."""
    kind, count = device_kind(strategy), strategy.num_replicas_in_sync
    name = "TPUStrategy" if kind == "TPU" else "MultiWorker" * (workers > 1) + "MirroredStrategy"
    spread = f" on {workers} workers" if workers > 1 else ""
    return f"{counted(count, f'{kind} device')}{spread} ({name})"


class _Mirrored(tf.distribute.MirroredStrategy):
    """A MirroredStrategy whose all-reduces do not collide with those of an earlier one.

    Each of TensorFlow's numbers its group of devices 1, and a process remembers that group's size.
    A second run on another number of devices would fail. There is no public way to set the number.
    """

    _bases = itertools.count(100, 100)

    def __init__(self, devices: list[str]) -> None:
        self._collective_key_base = next(self._bases)
        super().__init__(devices)


def _is_not_about_eager_overhead(record: logging.LogRecord) -> bool:
    """TensorFlow advises five times against running eagerly, which is what --debug asks for."""
    return "eagerly has significant overhead" not in str(record.msg)


def _on_tpu(name: str) -> tf.distribute.Strategy:
    """Start a TPU. This comes first, because it clears every variable and compiled function."""
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
        raise tpu_failure(name, error) from None


def _on_workers(topology: Topology, count: int | None) -> tf.distribute.Strategy:
    say(f"Worker {topology.rank} of {topology.workers} (from TF_CONFIG) waits for the others.")
    gpus = tf.config.list_physical_devices("GPU")
    if count is not None and count > max(len(gpus), 1):
        raise TokenloomError(
            f"--devices {count} is more than a worker can use here: it has {len(gpus)} GPUs, "
            "and a worker without any is one device.",
            option="devices",
        )
    # Between workers, TensorFlow takes NCCL only when asked.
    ways = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=ways.NCCL if gpus else ways.AUTO
    )
    try:
        if gpus and count:
            tf.config.set_visible_devices(gpus[:count], "GPU")
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except RuntimeError:
        raise TokenloomError(
            "TensorFlow has already started in this process, and workers must join before that.",
            advice="Train in a new process, "
            "and give metrics as functions or names, not as objects.",
        ) from None
    except tf.errors.OpError as error:
        cause = error.message.strip().partition("\n")[0]
        raise TokenloomError(
            f"the workers did not join: {cause}",
            advice="Check that each runs, and that the ports in TF_CONFIG are free and reachable.",
        ) from None


def _gpus(count: int | None) -> list[str]:
    names = [device.name for device in tf.config.list_logical_devices("GPU")]
    if count is not None and count > len(names):
        raise TokenloomError(
            f"--devices {count} asks for more GPUs than there are.",
            advice=f"Use --devices {len(names)}.",
            option="devices",
        )
    return names[:count]


def _cpus(count: int) -> list[str]:
    """Split the CPU into `count` logical devices, and return their names."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        with contextlib.suppress(RuntimeError):  # TensorFlow has started already
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)
    names = [device.name for device in tf.config.list_logical_devices("CPU")]
    if count > len(names):
        raise TokenloomError(
            f"TensorFlow has already started in this process, with {len(names)} of the {count} "
            "CPU devices asked for.",
            advice="Train before using TensorFlow, or in a new process.",
            option="devices",
        )
    return names[:count]
