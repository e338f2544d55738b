"""Reading weights without copying them, as `numpy()` would."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray


def view(variable: Any) -> NDArray[Any]:
    """Drop it before the next step, or that step cannot update the variable in place."""
    return np.asarray(memoryview(tf.convert_to_tensor(variable)))
