"""examples/fine_tune.py learns from a few images, and PyTorch reads what it saves."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"


def run(folder, *args):
    command = [sys.executable, "-m", "minigrad", "run", SCRIPT, folder, *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_it_tells_discs_from_squares(tmp_path):
    random = np.random.RandomState(0)
    for shape in "ellipse", "rectangle":
        (tmp_path / shape).mkdir()
        for i in range(20):
            image = Image.new("RGB", (80, 72), tuple(random.randint(0, 100, 3)))
            x, y = random.randint(12, 24, 2)
            draw = getattr(ImageDraw.Draw(image), shape)
            draw((x, y, x + 40, y + 40), fill=tuple(random.randint(150, 256, 3)))
            image.save(tmp_path / shape / f"{i}.png")
    child = run(tmp_path, "--size", "64", "--epochs", "3", "--batch-size", "8", "--device", "cpu")
    assert child.returncode == 0, child.stderr
    assert child.stdout.endswith("validation accuracy 100.0%\n"), child.stdout
    saved = torch.load(tmp_path / "fine_tuned.pt")
    assert saved["classes"] == ["ellipse", "rectangle"]
    assert saved["model"]["fc.weight"].shape == (2, 512)


def test_a_folder_without_classes_is_refused(tmp_path):
    child = run(tmp_path)
    assert child.returncode == 2 and "class folder" in child.stderr.splitlines()[-1]
