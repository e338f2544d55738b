"""Which devices train, and the tf.distribute strategy that joins them."""

import contextlib

import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.trainer.settings import TrainSettings


def make_strategy(settings: TrainSettings) -> tf.distribute.Strategy:
    """Call this before any other op: TensorFlow fixes its devices at the first."""
    if tf.config.list_physical_devices("GPU"):
        return tf.distribute.MirroredStrategy(_gpus(settings.devices))
    # The default all-reduce, NCCL, is for GPUs only.
    reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(_cpus(settings.devices or 1), reduction)


def describe(strategy: tf.distribute.Strategy) -> str:
    """Such as "2 GPU devices (MirroredStrategy)"."""
    kind = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type
    count = strategy.num_replicas_in_sync
    return f"{count} {kind} device{'s' * (count > 1)} ({type(strategy).__name__})"


def _gpus(count: int | None) -> list[str]:
    names = [device.name for device in tf.config.list_logical_devices("GPU")]
    if count is not None and count > len(names):
        raise TokenloomError(
            f"--devices {count} asks for more GPUs than there are. Use --devices {len(names)}."
        )
    return names[:count]


def _cpus(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        with contextlib.suppress(RuntimeError):  # TensorFlow has started already
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)
    names = [device.name for device in tf.config.list_logical_devices("CPU")]
    if count > len(names):
        raise TokenloomError(
            f"TensorFlow has already started in this process, with {len(names)} of the {count} "
            "CPU devices asked for.\nTrain before using TensorFlow, or in a new process."
        )
    return names[:count]
