"""A step of training or of validation, and the model and optimizer that take it.

    each replica:   summed loss and its gradient, over its rows    (XLA)
    all together:   sum the losses, gradients and tokens' weights  (all-reduce)
    each replica:   with Muon, orthogonalise some of the matrices  (XLA)
    all together:   exchange those                                 (all-reduce)
    each replica:   divide by the weight, clip, update             (XLA)

Only sums are taken before the all-reduce, so the update is the same however the rows are divided
among replicas and accumulated parts, even when some of them have no token that counts.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.trainer.data.reader import Batch
from tokenloom.trainer.devices.memory import check_memory
from tokenloom.trainer.devices.strategy import DistributedBatches, device_kind
from tokenloom.trainer.inference.generate import Decoder
from tokenloom.trainer.loop.optimizer import (
    Optimizer,
    Schedule,
    Tensors,
    Update,
    auto_precision,
    computing_in,
)
from tokenloom.trainer.model.architectures import new_backbone
from tokenloom.trainer.model.huggingface import ModelFiles
from tokenloom.trainer.model.objective import Objective
from tokenloom.trainer.model.ops import HOST_HAS_XLA, view
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.runs.checkpoints import Checkpoint
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.plan import RunPlan
from tokenloom.trainer.settings import BALANCED_MUON, Custom, GenerateSettings, TrainSettings

Element = tuple[Batch, tf.Tensor]  # a batch, and a dropout key for each of its rows

_CPU_ACTIVATION_BYTES = 2.5e9  # by default, a CPU splits a step whose activations need more


class StepResult(NamedTuple):
    """What one or more steps report. These are tensors here, and NumPy values once returned."""

    sums: Any  # the summed loss, the summed weight of its tokens, and then the metrics' sums
    tokens: Any  # how many were not padding, whether or not they count in the loss
    waited: Any  # the seconds spent waiting for input
    rate: Any  # the learning rate of the last step
    norm: Any  # the norm of its gradient


class Learner:
    """A model with its optimizer and its step functions, on a strategy's devices."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        plan: RunPlan,
        seq_len: int,
        settings: TrainSettings,
        custom: Custom,
        weight_decay: tf.Variable | None = None,
    ) -> None:
        """A variable `weight_decay` takes the place of the plan's, and can change later."""
        self.strategy, self._plan, self._settings = strategy, plan, settings
        self.on_cpu, self._on_tpu = (device_kind(strategy) == kind for kind in ("CPU", "TPU"))
        self.precision = settings.precision
        if self.precision == "auto":
            chosen = plan.cpu_precision if self.on_cpu else None
            self.precision = chosen or auto_precision(device_kind(strategy))
        if self._on_tpu and self.precision == "float16":
            raise TokenloomError(
                "a TPU has no float16.", advice="Use --precision bfloat16.", option="precision"
            )
        self.steps_per_call = settings.steps_per_call or (32 if self._on_tpu else 1)
        replicas = strategy.num_replicas_in_sync
        self._share = -(-plan.batch_size // replicas)  # one replica's rows in a step
        cpu_replicas = len(strategy.extended.worker_devices) if self.on_cpu else 0
        check_memory(plan, seq_len, cpu_replicas)
        schedule = custom.schedule or Schedule(plan.learning_rate, plan.warmup_steps, plan.steps)
        try:
            with strategy.scope(), computing_in(self.precision):
                self.model = new_backbone(plan.config, plan.seed)
                self.optimizer = Optimizer(
                    {name: weight.value for name, weight in self.model.named_weights().items()},
                    schedule,
                    plan.weight_decay if weight_decay is None else weight_decay,
                    plan.clip_norm,
                    self.model.decayed_weights(),
                    None if plan.optimizer == "adamw" else self.model.muon_matrices(),
                    scales_loss=self.precision == "float16",
                    balanced=plan.optimizer == BALANCED_MUON,
                )
        except tf.errors.ResourceExhaustedError:
            raise TokenloomError(
                f"{plan.config.parameters:,} parameters and their optimizer do not fit in a "
                "device's memory.",
                advice="Choose a smaller model.",
            ) from None
        self.model.recompute = settings.recompute
        self.objective = Objective(self.model, custom.loss, custom.metrics)
        self.objective.check_summable(taken=metrics.KEYS)
        self._divide_steps(settings.accumulate or self._parts_that_fit(seq_len))
        activations = self.model.activation_bytes(seq_len) * self.rows_at_once // replicas
        check_memory(plan, seq_len, cpu_replicas, activations)
        self._decoder: Decoder | None = None

    @property
    def variables(self) -> list[tf.Variable]:
        return [*self.optimizer.weights.values(), *self.optimizer.state.values()]

    @property
    def rows_at_once(self) -> int:
        """How many rows are in memory together during training, over all replicas."""
        replicas = self.strategy.num_replicas_in_sync
        return -(-self._plan.batch_size // (replicas * self.accumulate)) * replicas

    @property
    def idle_replicas(self) -> int:
        """How many replicas get only padding. The reader fills one's parts before the next's."""
        replicas = self.strategy.num_replicas_in_sync
        each = self.rows_at_once // replicas * self.accumulate
        return (replicas * each - self._plan.batch_size) // each

    @property
    def can_divide(self) -> bool:
        """Whether more parts would put fewer rows in memory."""
        return self.accumulate < self._share

    def double_parts(self) -> None:
        """Compute each step from now on in twice as many parts."""
        self._divide_steps(2 * self.accumulate)

    def is_at(self, step: int) -> bool:
        """Whether every replica of this worker has had just this many updates."""
        counts = self.strategy.experimental_local_results(self.optimizer.step)
        return all(count.numpy() == step for count in counts)

    def largest_weight(self) -> float:
        """Return the largest magnitude. On an accelerator, this copies every weight to the host."""
        return float(np.max([(-w.min(), w.max()) for w in map(view, self.model.weights)]))

    def sample(self, tokenizer: Tokenizer, length: int, question: list[int] | None = None) -> str:
        """Generate text or a reply, from the same seed each time, so only the model changes it."""
        if self._decoder is None:
            model = self.model
            if self._on_tpu:  # decoding is many small calls, which suit the host better
                with tf.device("CPU:0"), computing_in("float32"):
                    model = new_backbone(self._plan.config)
            self._decoder = Decoder(model)
        if self._on_tpu:
            self._decoder.backbone.set_weights(self.model.get_weights())
        settings = GenerateSettings(max_new_tokens=length, seed=self._plan.seed)
        with tf.device("CPU:0" if self._on_tpu else None):
            if question:
                return self._decoder.reply(question, settings, tokenizer)
            return self._decoder.text("", settings, tokenizer)

    def load(self, origin: Checkpoint | ModelFiles) -> None:
        """Load a model's weights, and from a checkpoint also the optimizer's state."""
        if isinstance(origin, Checkpoint):
            self.model.read_weights(locate(origin.path))
            self.optimizer.load(origin.path)
        else:
            self.model.read_weights(origin)

    def reset(self, plan: RunPlan) -> None:
        """Begin again with the first weights of a plan that has the same model and batch."""
        self._plan = plan
        self.model.set_weights(new_backbone(plan.config, plan.seed).get_weights())
        for name, variable in self.optimizer.state.items():
            if not name.startswith("loss_scale"):
                variable.assign(tf.zeros_like(variable))

    def write(self, tokenizer: Tokenizer, folder: Path) -> None:
        self.model.write_folder(folder, tokenizer)
        self.optimizer.save(folder)

    def _divide_steps(self, parts: int) -> None:
        self.accumulate = min(parts, self._share)  # further parts would hold only padding
        self.steps = StepFunctions(
            self.strategy, self.objective, self.optimizer, self.accumulate, self._settings.debug
        )

    def _parts_that_fit(self, seq_len: int) -> int:
        """Choose how many parts a step has by default.

        A CPU is no faster with more rows at once, and a process that runs out of memory there is
        killed with no error to catch.
        """
        if not self.on_cpu:
            return 1
        at_once = max(int(_CPU_ACTIVATION_BYTES / self.model.activation_bytes(seq_len)), 1)
        return -(-self._share // at_once)


class StepFunctions:
    """Makes the functions that take steps, each on the next of some distributed batches."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        objective: Objective,
        optimizer: Optimizer,
        accumulate: int = 1,
        eager: bool = False,
    ) -> None:
        self._strategy, self._objective, self._optimizer = strategy, objective, optimizer
        self._accumulate, self._eager = accumulate, eager
        self._on_tpu = device_kind(strategy) == "TPU"
        self._score = self._function(self._sums_of, compiled=True)
        self._gradients, self._share = self._gradients_of, self._share_of
        self._update, self._train = self._update_with, self._step
        if is_whole := strategy.num_replicas_in_sync == accumulate == 1:
            # There is nothing to sum, so the whole step is one program, in which the gradients can
            # reuse the activations' memory.
            self._train = self._function(self._train, compiled=True)
        else:  # the all-reduce cannot be compiled, so it runs between these
            self._gradients = self._function(self._gradients, compiled=True)
            self._share = self._function(self._share, compiled=True)
            self._update = self._function(self._update, compiled=True)
        # On a CPU, Python can call that program itself. A graph around it would save 0.4 ms a step,
        # but TensorFlow would go over the whole step again for each reader, for about a second.
        self._is_direct = is_whole and device_kind(strategy) == "CPU" and not eager

    def training(
        self, batches: DistributedBatches, several: bool = False
    ) -> Callable[[int], StepResult]:
        """Return a function that takes a number of steps, which must be 1 without `several`."""
        if self._is_direct and not several and self._optimizer.loss_scale is None:
            return self._direct_training(batches)

        def one(handles: list[tf.Tensor]) -> StepResult:
            element, waited = _timed(lambda: batches.fetch(handles))
            if device_kind(self._strategy) == "CPU":  # a lone core would read the clock last
                with tf.control_dependencies([waited]):
                    element = tf.nest.map_structure(tf.identity, element, expand_composites=True)
            sums, update = self._until_applied(element)
            sums = tf.cast(sums, tf.float64)
            return StepResult(sums[:-1], sums[-1], waited, update.rate, update.norm)

        def many(handles: list[tf.Tensor], count: tf.Tensor) -> StepResult:
            def another(done: tf.Tensor, before: StepResult) -> tuple[tf.Tensor, StepResult]:
                now = one(handles)
                return done + 1, now._replace(
                    sums=before.sums + now.sums,
                    tokens=before.tokens + now.tokens,
                    waited=before.waited + now.waited,
                )

            none, zero = tf.cast(self._no_sums()[:-1], tf.float64), tf.zeros((), tf.float64)
            start = 0, StepResult(none, zero, zero, 0.0, 0.0)
            return _loop(lambda done, _: done < count, another, start)[1]

        run = self._function(many if several else one)

        def take(count: int) -> StepResult:
            result = run(batches.handles, tf.constant(count)) if several else run(batches.handles)
            return StepResult(*(value.numpy() for value in result))

        return take

    def validation(self, batches: DistributedBatches) -> Callable[[], Any]:
        """Return a function that scores the next batch, and gives its sums."""
        if self._is_direct:
            fetch, run = self._direct(self._score, batches)
            return lambda: run(fetch(batches.handles)).numpy()[:-1]

        def score(batch: Batch) -> tf.Tensor:
            return _all_reduce(self._score(batch))

        run = self._function(lambda handles: self._on_replicas(score, batches.fetch(handles)))
        return lambda: run(batches.handles).numpy()[:-1]

    def _direct_training(self, batches: DistributedBatches) -> Callable[[int], StepResult]:
        fetch, run = self._direct(self._train, batches)

        def take(_: int) -> StepResult:
            began = time.perf_counter()
            element, waited = fetch(batches.handles), time.perf_counter() - began
            sums, update = run(element)
            sums = sums.numpy().astype(np.float64)
            return StepResult(sums[:-1], sums[-1], waited, update.rate.numpy(), update.norm.numpy())

        return take

    def _direct(self, function: Any, batches: DistributedBatches) -> tuple[Any, Any]:
        """Trace the fetch of an element, and `function` of it. Traces are quicker to call."""
        local = self._strategy.experimental_local_results
        fetch = tf.function(lambda handles: local(batches.fetch(handles))[0], autograph=False)
        fetch = fetch.get_concrete_function(batches.handles)
        spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, fetch.structured_outputs)
        return fetch, function.get_concrete_function(spec)

    def _until_applied(self, element: Any) -> tuple[tf.Tensor, Update]:
        """Take a step. If it overflows in float16, take it again at a smaller loss scale."""
        if self._optimizer.loss_scale is None:
            return self._on_replicas(self._train, element)
        start = self._no_sums(), Update(tf.zeros(()), tf.zeros(()), tf.constant(True))
        return _loop(
            lambda _, update: update.overflowed,
            lambda *_: self._on_replicas(self._train, element),
            start,
        )

    def _step(self, element: Element) -> tuple[tf.Tensor, Update]:
        sums, gradients = _all_reduce(self._accumulated(element))
        replica, shared = tf.distribute.get_replica_context(), None
        if replica.num_replicas_in_sync > 1 and self._optimizer.has_work_to_share:
            number = tf.cast(replica.replica_id_in_sync_group, tf.int32)
            shared = _all_reduce(self._share(sums, gradients, number))
        return sums, self._update(sums, gradients, shared)

    def _accumulated(self, element: Element) -> tuple[tf.Tensor, Tensors]:
        """Compute the sums and the gradients part by part, and add them up."""
        count = self._accumulate
        if count == 1:
            return self._gradients(*element)
        parts = tf.nest.map_structure(lambda t: tf.stack(tf.split(t, count)), element)

        def add_part(i: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
            part = tf.nest.map_structure(lambda t: t[i], parts)
            return i + 1, tf.nest.map_structure(tf.add, total, self._gradients(*part))

        zeros = {name: tf.zeros(weight.shape) for name, weight in self._optimizer.weights.items()}
        return _loop(lambda i, _: i < count, add_part, (0, (self._no_sums(), zeros)))[1]

    def _gradients_of(self, batch: Batch, row_keys: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        batch, scale = self._objective.counted(batch), self._scale()
        with tf.GradientTape() as tape:
            loss, metrics = self._objective.sums(batch, row_keys, scale)
        gradients = tape.gradient(loss, dict(self._optimizer.weights))
        if any(gradient is None for gradient in gradients.values()):
            raise TokenloomError(
                "the loss has no gradient.",
                advice="Compute it from the logits with tensor operations: "
                "not argmax, and not NumPy.",
                option="loss",
            )
        return _sums(loss / scale, batch, metrics), gradients

    def _share_of(self, sums: tf.Tensor, gradients: Tensors, replica: tf.Tensor) -> list[tf.Tensor]:
        replicas = self._strategy.num_replicas_in_sync
        return self._optimizer.share(self._mean(sums, gradients), replica, replicas)

    def _update_with(
        self, sums: tf.Tensor, gradients: Tensors, shared: list[tf.Tensor] | None
    ) -> Update:
        return self._optimizer.apply(self._mean(sums, gradients), shared)

    def _mean(self, sums: tf.Tensor, gradients: Tensors) -> Tensors:
        # A step can lack any token that counts, if its rows hold only prompts.
        share = tf.math.divide_no_nan(1.0, sums[1] * self._scale())
        return {name: gradient * share for name, gradient in gradients.items()}

    def _sums_of(self, batch: Batch) -> tf.Tensor:
        batch = self._objective.counted(batch)
        loss, metrics = self._objective.sums(batch)
        return _sums(loss, batch, metrics)

    def _scale(self) -> tf.Tensor | float:
        scale = self._optimizer.loss_scale
        return 1.0 if scale is None else tf.convert_to_tensor(scale.value)

    def _no_sums(self) -> tf.Tensor:
        return tf.zeros([3 + self._objective.size])

    def _on_replicas(self, function: Callable[[Any], Any], element: Any) -> Any:
        """Run `function` on every replica, and return its result, which must be the same on all."""
        function = tf.autograph.experimental.do_not_convert(function)
        results = self._strategy.run(function, (element,))
        return self._strategy.experimental_local_results(results)[0]

    def _function(self, function: Callable[..., Any], compiled: bool = False) -> Callable[..., Any]:
        if self._eager:
            return function
        compiled = compiled and (HOST_HAS_XLA or self._on_tpu)
        return tf.function(function, jit_compile=compiled or None, autograph=False)


def _sums(loss: tf.Tensor, batch: Batch, metrics: tf.Tensor) -> tf.Tensor:
    """Return `StepResult`'s sums and then its tokens as one vector, for a single all-reduce."""
    inputs, _, weights = batch
    tokens = tf.reduce_sum(tf.cast(inputs["segment_ids"] != 0, tf.float32))
    return tf.concat([[loss, tf.reduce_sum(weights)], metrics, [tokens]], 0)


def _all_reduce(sums: Any) -> Any:
    replica = tf.distribute.get_replica_context()
    return replica.all_reduce("SUM", sums) if replica.num_replicas_in_sync > 1 else sums


def _loop(condition: Callable[..., Any], body: Callable[..., Any], start: Any) -> Any:
    # Iterations must not overlap, or the activations of several would be in memory together.
    return tf.while_loop(condition, body, start, parallel_iterations=1)


def _timed(fetch: Callable[[], Any]) -> tuple[Any, tf.Tensor]:
    """Return what `fetch` gives, and the seconds that it took inside the graph."""
    began = tf.timestamp()
    with tf.control_dependencies([began]):
        element = fetch()
    with tf.control_dependencies(tf.nest.flatten(element, expand_composites=True)):
        return element, tf.timestamp() - began
