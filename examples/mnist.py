"""Teach a network to read handwritten digits: eagerly, compiled, or as a static program."""

import argparse

from tqdm import tqdm

import minigrad
from minigrad import lr, nn, optim, static
from minigrad.datasets import MNIST
from minigrad.nn.functional import cross_entropy
from minigrad.utils.data import DataLoader


class Standardize(nn.Module):
    """Give MNIST's pixels a mean of 0 and a deviation of 1."""

    def forward(self, images):
        return (images - 0.1307) / 0.3081


def lenet():
    return nn.Sequential(
        Standardize(),
        nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(50 * 4 * 4, 10),
    )  # fmt: skip


def mlp():
    return nn.Sequential(
        Standardize(), nn.Flatten(),
        nn.Linear(28 * 28, 256), nn.ReLU(),
        nn.Linear(256, 128), nn.ReLU(),
        nn.Linear(128, 10),
    )  # fmt: skip


# Each mode turns the same model and optimizer into two functions: train_step and predict.


def eager_mode(model, optimizer, device):
    """Every operation runs as Python reaches it, so print and pdb work anywhere."""

    def train_step(images, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return train_step, model


def compile_mode(model, optimizer, device):
    """The eager code is traced once for each batch shape, and then replayed in C++."""
    train_step, predict = eager_mode(model, optimizer, device)
    return minigrad.compile(train_step), minigrad.compile(predict)


def static_mode(model, optimizer, device):
    """A program is written down first, for any batch size, and an executor runs it."""
    program, startup = static.Program(), static.Program()
    with static.program_guard(program, startup):
        scores = model(static.data("images", [None, 1, 28, 28], "float32"))
        loss = cross_entropy(scores, static.data("labels", [None], "int64"))
        optimizer.minimize(loss)
    test_program = program.clone(for_test=True)
    executor = static.Executor(device)
    executor.run(startup)

    def train_step(images, labels):
        feed = {"images": images, "labels": labels}
        return executor.run(program, feed, [loss], return_numpy=False)[0]

    def predict(images):
        return executor.run(test_program, {"images": images}, [scores], return_numpy=False)[0]

    return train_step, predict


MODELS = {"lenet": lenet, "mlp": mlp}
MODES = {"eager": eager_mode, "static": static_mode, "compile": compile_mode}


def train(model, mode, train_set, test_set, epochs, device):
    """Train the model, and return the share of the test images that it then reads correctly."""
    batches = DataLoader(train_set, batch_size=128, shuffle=True)
    schedule = lr.CosineAnnealingDecay(4e-3, T_max=epochs * len(batches))
    optimizer = optim.Adam(model.parameters(), lr=schedule)  # each update moves the schedule on
    train_step, predict = mode(model, optimizer, device)

    for epoch in range(1, epochs + 1):
        progress = tqdm(batches, desc=f"epoch {epoch}/{epochs}", unit="batch")
        for images, labels in progress:
            loss = train_step(images.to(device), labels.to(device))
            progress.set_postfix(loss=f"{loss.item():.3f}", lr=f"{schedule():.1e}", refresh=False)

    model.eval()
    correct = 0
    with minigrad.no_grad():
        for images, labels in DataLoader(test_set, batch_size=250):
            guesses = predict(images.to(device)).argmax(dim=1)
            correct += (guesses == labels.to(device)).sum().item()
    return correct / len(test_set)


def load_digits(path, download=False):
    if path is not None or download:
        splits = [MNIST(path, train, download) for train in (True, False)]
        if any((split.targets < 0).any() for split in splits):  # as in Kaggle's competition
            raise ValueError(f"{path} has images without labels, and both splits need them")
        return splits
    return MNIST.sample(train=True), MNIST.sample(train=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, default="eager", help="default: eager")
    parser.add_argument("--model", choices=MODELS, default="lenet", help="default: lenet")
    parser.add_argument("--data", metavar="PATH", help="a folder or file: IDX, .npz, CSV or .zip")
    parser.add_argument("--download", action="store_true", help="fetch MNIST if it is missing")
    parser.add_argument("--epochs", metavar="N", type=int, default=3, help="default: 3")
    parser.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
    parser.add_argument("--save", metavar="FILE", help="write the trained model for inference")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")

    minigrad.manual_seed(0)
    try:
        model = MODELS[args.model]().to(args.device)
        train_set, test_set = load_digits(args.data, args.download)
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))

    if args.data is None and not args.download:
        print("Using the sample of MNIST that comes with minigrad; --download fetches all of it.")
    print(f"Training {args.model} in {args.mode} mode on {len(train_set):,} images.")
    accuracy = train(model, MODES[args.mode], train_set, test_set, args.epochs, args.device)
    print(f"test accuracy: {accuracy:.2%}")
    if args.save:
        example = minigrad.zeros(1, 1, 28, 28, device=args.device)
        static.save_inference_model(args.save, [example], model)


if __name__ == "__main__":
    main()
