"""A step's loss is the weighted mean over its whole batch, of which many tokens may not count."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tokenloom import GPT2Config, TokenloomError
from tokenloom.trainer.data import reader
from tokenloom.trainer.devices.strategy import DistributedBatches, make_strategy
from tokenloom.trainer.devices.team import Team
from tokenloom.trainer.devices.topology import choose
from tokenloom.trainer.loop.step import Learner
from tokenloom.trainer.runs.plan import RunPlan
from tokenloom.trainer.settings import Custom, TrainSettings

IDS = np.random.default_rng(0).integers(0, 50, (8, 7), np.int32)
SEGMENTS = (np.arange(6) < np.array([6, 5, 6, 2, 6, 3, 4, 0])[:, None]).astype(np.int32)
# Of four parts, the first two have no weight, and they are all that the first of two replicas gets.
WEIGHTS = np.zeros((8, 6), np.float32)
WEIGHTS[4, 1:], WEIGHTS[6, 3] = 1, 0.5


def check_steps(several=False, **options):
    settings = TrainSettings(**options)
    strategy = make_strategy(choose(settings), settings)
    plan = RunPlan(GPT2Config(50, 6, 8, 1, 2), 9, 8, 0.01, 0, 0.0, 0.0, 0, 0.0, "adamw")
    learner = Learner(strategy, plan, 6, settings, Custom())
    model, inputs = learner.model, {"input_ids": IDS[:, :-1], "segment_ids": SEGMENTS}
    with tf.GradientTape() as tape:
        logits = model.logits(model(inputs))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(IDS[:, 1:], logits)
        mean = tf.reduce_sum(losses * WEIGHTS) / 5.5
    gradients = tape.gradient(mean, dict(learner.optimizer.weights))

    def read(context):
        steps = [
            ((inputs, IDS[:, 1:], w), np.zeros((8, 2), np.int32)) for w in (WEIGHTS, 0 * WEIGHTS)
        ]
        rows = tf.data.Dataset.from_tensor_slices(
            tf.nest.map_structure(lambda *both: np.concatenate(both), *steps)
        )
        return reader._endless(rows.repeat().batch(8 // context.num_replicas_in_sync, True))

    take = learner.steps.training(DistributedBatches(strategy, Team(), read), several)
    result = take(1)
    assert (result.sums[1], result.tokens) == (5.5, 32)
    assert result.sums[0] / 5.5 == pytest.approx(float(mean), rel=1e-5)
    for name, gradient in gradients.items():  # Adam's first mean is a tenth of the gradient
        first_mean = learner.optimizer.state[f"{name}.mean"].numpy()
        np.testing.assert_allclose(10 * first_mean, gradient, rtol=0, atol=1e-5, err_msg=name)

    empty = take(1)
    assert (*empty.sums, empty.tokens, empty.norm) == (0, 0, 32, 0)
    assert np.isfinite(learner.largest_weight())


def test_parts_without_weight_leave_the_mean_over_the_whole_batch():
    check_steps(accumulate=4, debug=True)


@pytest.mark.parametrize("several", [False, True])
def test_so_does_a_whole_step_called_from_python_or_from_a_graph(several):
    check_steps(several)


@pytest.mark.slow
def test_so_does_a_replica_without_weight():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr


def test_a_run_goes_through_steps_without_weight_and_refuses_to_validate_on_none(
    data, commit_shards, tmp_path, monkeypatch
):
    from small_run import logged, run

    def parse(*arguments, parse=reader.parse):
        inputs, targets, weights = parse(*arguments)
        return inputs, targets, tf.where(targets == ord("!"), weights, 0.0)

    monkeypatch.setattr(reader, "parse", parse)
    options = {"steps": 6, "batch_size": 1, "log_every": 1, "debug": True}
    with pytest.raises(TokenloomError, match="no token counts"):
        run(data, tmp_path / "refused", **options)

    commit_shards(tmp_path / "data", [["a long question", "a long answer!", "another one too"]])
    run(tmp_path / "data", tmp_path / "run", **options)
    lines, loss = logged(tmp_path / "run"), 0
    assert sum(line["gradient_norm"] > 0 for line in lines) == 2
    for line in lines:
        assert (line["loss"] == loss) == (line["gradient_norm"] == 0)
        assert line["tokens_per_second"] > 0
        loss = line["loss"]


if __name__ == "__main__":  # in a process of its own, because the first op fixes the devices
    check_steps(devices=2, accumulate=2)
