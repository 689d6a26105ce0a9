"""Fine-tunes a published ResNet-18 on a folder of images, which has a subfolder for each class.

    python -m minigrad run examples/fine_tune.py FOLDER

It is a plain PyTorch script. It needs timm and torchvision, installed as docs/pytorch.md says, and
downloads 47 MB of weights from Hugging Face the first time.
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

MODEL = "resnet18.a1_in1k"
HELD_OUT = 5  # every fifth image is for validation


def loaders(args, mean, std):
    """One for training and one for validation, and the names of the classes."""

    def images(*steps):
        steps = *steps, transforms.ToTensor(), transforms.Normalize(mean, std)
        return datasets.ImageFolder(args.folder, transforms.Compose(steps))

    varied = images(
        transforms.RandomResizedCrop(args.size, (0.5, 1)), transforms.RandomHorizontalFlip()
    )
    plain = images(transforms.Resize(args.size), transforms.CenterCrop(args.size))
    if len(plain.classes) < 2 or len(plain) < HELD_OUT:
        raise ValueError(f"{args.folder} needs at least 2 classes and {HELD_OUT} images")
    training = Subset(varied, [i for i in range(len(varied)) if i % HELD_OUT])
    validation = Subset(plain, range(0, len(plain), HELD_OUT))
    return (
        DataLoader(training, args.batch_size, shuffle=True, num_workers=args.workers),
        DataLoader(validation, args.batch_size, num_workers=args.workers),
        plain.classes,
    )


def train(model, loader, optimizer, scheduler, device):
    # Batch normalization keeps ImageNet's statistics, which a few small batches would spoil.
    model.eval()
    total = 0.0
    for images, labels in loader:
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item() * len(labels)
    return total / len(loader.dataset)


@torch.no_grad()
def accuracy(model, loader, device):
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    return right / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="of the crops, in pixels")
    parser.add_argument("--lr", type=float, default=1e-2, help="the body gets a hundredth of it")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("fine_tuned.pt"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.size) < 1:
        parser.error("--epochs, --batch-size and --size must be positive")
    if not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent} for --output")

    torch.manual_seed(args.seed)
    published = timm.get_pretrained_cfg(MODEL)
    try:
        training, validation, classes = loaders(args, published.mean, published.std)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    model = timm.create_model(MODEL, pretrained=True, num_classes=len(classes)).to(args.device)
    body = [p for name, p in model.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": body, "lr": args.lr / 100}, {"params": model.fc.parameters()}]
    optimizer = torch.optim.AdamW(groups, args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training))

    for epoch in range(1, args.epochs + 1):
        loss = train(model, training, optimizer, scheduler, args.device)
        score = accuracy(model, validation, args.device)
        print(f"epoch {epoch}: loss {loss:.4f}, validation accuracy {score:.1%}")
        torch.save({"model": model.state_dict(), "classes": classes}, args.output)


if __name__ == "__main__":
    main()
