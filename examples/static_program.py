"""Build a classifier by hand as a static program, with one program to train it and one to test."""

import math

import numpy as np

import minigrad
from minigrad import lr, nn, optim, static
from minigrad.nn.functional import cross_entropy, dropout

STEPS = 600


def spirals(count, rng):
    """Points on three interleaved spirals, and the spiral of each."""
    labels, radius = rng.integers(0, 3, count), rng.uniform(0.1, 1, count)
    angle = 2 * math.pi * labels / 3 + 4 * radius + rng.normal(0, 0.15, count)
    return {"points": (radius * [np.cos(angle), np.sin(angle)]).T, "labels": labels}


def dense(x, width):
    """A parameter gets its value at once. Only the operations on it are recorded."""
    weight = nn.Parameter(minigrad.randn(x.shape[1], width) / math.sqrt(x.shape[1]))
    bias = nn.Parameter(minigrad.zeros(width))
    return x @ weight + bias


def main():
    minigrad.manual_seed(0)
    train, startup = static.Program(), static.Program()
    with static.program_guard(train, startup):
        points = static.data("points", [None, 2], "float32")  # None: any batch size
        labels = static.data("labels", [None], "int64")
        hidden = dense(dense(points, 64).tanh(), 64).relu()
        scores = dense(dropout(hidden, 0.1), 3)
        loss = cross_entropy(scores, labels)
        accuracy = (scores.argmax(1) == labels).float().mean()
        test = train.clone(for_test=True)  # no dropout, and it changes nothing

        seen = static.create_global_var([], 0, "int64", name="seen")
        seen += points.shape[0]
        parameters = [parameter for parameter, _ in static.append_backward(loss)]
        decay = lr.CosineAnnealingDecay(0.02, T_max=STEPS)
        optim.Adam(parameters, lr=decay).minimize(loss)
        rate = decay()  # this program's learning-rate variable

    print(test)
    executor, rng = static.Executor("cpu"), np.random.default_rng(0)
    executor.run(startup)
    for step in range(STEPS):
        values = executor.run(train, feed=spirals(64, rng), fetch_list=[loss, rate, "seen"])
        if step % 100 == 0:
            print("loss {:.3f}, rate {:.4f}, {} points seen".format(*values))
    (share,) = executor.run(test, feed=spirals(1000, rng), fetch_list=[accuracy])
    print(f"test accuracy: {share:.2%}")


if __name__ == "__main__":
    main()
