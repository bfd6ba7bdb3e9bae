"""Check a large array and a tree, then find why a softmax fails in float16. Needs only NumPy."""

import time

import numpy as np

import arraycheck as ac

rng = np.random.default_rng(0)

activations = np.maximum(rng.standard_normal((8192, 8192), np.float32), 0)
start = time.perf_counter()
s = ac.check(activations, "activations")
seconds = time.perf_counter() - start
print(s)
print(f"{activations.nbytes / 1e6:.0f} MB in {seconds * 1e3:.0f} ms, on the {s.kernel} kernel\n")


def softmax(logits):
    mass = np.exp(logits)
    return {"logits": logits, "mass": mass, "probs": mass / mass.sum(axis=1, keepdims=True)}


logits = (4 * rng.standard_normal((64, 100))).astype(np.float16)
with np.errstate(all="ignore"):
    layer = softmax(logits)
print(ac.stats(layer, "softmax"), "\n")

try:
    ac.check(layer["probs"], "probs")
except ac.NonFiniteError as error:
    print(f"NonFiniteError: {error}\n")

print(ac.locate(softmax)(logits))
