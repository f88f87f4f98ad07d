"""Turning one image's logits into probabilities, without torch."""

import numpy as np

SOFTMAX_GRAPH = """classify (float[1, c] output) => (float[c] answer) <int64[1] batch = {0}> {
    logits = Squeeze (output, batch)
    answer = Softmax (logits)
}"""


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
