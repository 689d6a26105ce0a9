import copy
import hashlib
import pickle
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from sides import fill, gradients, randn
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, models, transforms, tv_tensors, utils
from torchvision.transforms import InterpolationMode, v2

NEAREST, BILINEAR, BICUBIC = (InterpolationMode(x) for x in ("nearest", "bilinear", "bicubic"))
CORNERS = [[0, 0], [27, 0], [27, 19], [0, 19]], [[2, 3], [25, 1], [26, 18], [1, 16]]


def pixels(*shape):
    return (randn(*shape) * 60 + 128).clamp(0, 255).to(torch.uint8)


def picture():
    return Image.fromarray(pixels(20, 28, 3).numpy())


def shown(value):
    """With the names of the classes, and images as arrays."""
    if isinstance(value, dict):
        return {key: shown(x) for key, x in value.items()}
    if isinstance(value, tuple | list):
        return [shown(x) for x in value]
    if isinstance(value, Image.Image):
        return value.mode, np.asarray(value).astype(int)
    if isinstance(value, torch.Tensor):
        wide = value.int() if value.dtype is torch.uint8 else value  # differences must not wrap
        extras = [str(getattr(value, name, None)) for name in ("format", "canvas_size")]
        return type(value).__name__, value.element_size(), extras, wide.as_subclass(torch.Tensor)
    return value


# ---- Data sets ----


def batches(dataset):
    return [list(DataLoader(dataset, 4, num_workers=workers)) for workers in (0, 2)]


def case_cifar10():
    folder = Path("cifar", datasets.CIFAR10.base_folder)
    folder.mkdir(parents=True)

    def write(name, contents):
        (folder / name).write_bytes(data := pickle.dumps(contents))
        return [name, hashlib.md5(data).hexdigest()]

    def part(name):
        return write(name, {"data": pixels(6, 3072).numpy(), "labels": [0, 1, 2, 2, 1, 0]})

    class Generated(datasets.CIFAR10):
        train_list, test_list = (part("data_batch_1"),), (part("test_batch"),)
        meta = datasets.CIFAR10.meta | {"md5": write("batches.meta", {"label_names": "abc"})[1]}

    old = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)])
    new = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.CenterCrop(24)])
    return batches(Generated("cifar", True, old)), batches(Generated("cifar", False, new))


def case_image_folder():
    for number, name in enumerate(["cat/a.png", "cat/b.jpg", "dog/c.png", "dog/d.bmp", "e/f.png"]):
        (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
        picture().convert("L" if number == 2 else "RGB").save(path)
    preset = models.ResNet18_Weights.DEFAULT.transforms(crop_size=12, resize_size=16)
    dataset = datasets.ImageFolder("images", preset)
    alone = DataLoader(datasets.ImageFolder("images", v2.ToImage()), None, num_workers=1)
    return dataset.class_to_idx, batches(dataset), shown(list(alone))


# ---- Transforms ----


def geometric(F, x):
    return [
        *(F.resize(x, size, mode) for size in (9, [30, 17]) for mode in (BILINEAR, BICUBIC)),
        F.resize(x, [9, 40], NEAREST),
        F.resize(x, [9, 12], antialias=None if isinstance(x, torch.Tensor) else True),
        F.resized_crop(x, 2, 3, 12, 15, [8, 8]),
        F.crop(x, -2, 3, 12, 30),
        F.center_crop(x, [10, 32]),
        *(F.pad(x, [1, 2, 3, 4], 0, mode) for mode in ("constant", "edge", "reflect", "symmetric")),
        F.hflip(x),
        F.vflip(x),
        F.rotate(x, 31, NEAREST, expand=True),
        F.rotate(x, 90),
        F.affine(x, 17, [1, 2], 1.2, [5, 3], BILINEAR, fill=7),
        F.perspective(x, *CORNERS),
    ]


def photometric(F, x):
    return [
        F.adjust_brightness(x, 1.3),
        F.adjust_contrast(x, 0.7),
        F.adjust_saturation(x, 1.4),
        F.adjust_hue(x, 0.2),
        F.adjust_gamma(x, 0.8),
        F.adjust_sharpness(x, 1.5),
        F.autocontrast(x),
        F.invert(x),
        F.solarize(x, 0.5),
        F.rgb_to_grayscale(x, 3),
        F.gaussian_blur(x, [3, 5]),
        F.ten_crop(x, [8, 8]),
    ]


def functional(x):
    both = transforms.functional, v2.functional
    found = [[geometric(F, x), photometric(F, x)] for F in both]
    if isinstance(x, torch.Tensor):
        found += [F.elastic_transform(x, randn(1, 20, 28, 2) / 20) for F in both]
    if getattr(x, "dtype", torch.uint8) is torch.uint8:
        found += [[F.equalize(x), F.posterize(x, 3)] for F in both]
        wide = v2.functional.to_dtype(v2.functional.to_image(x), torch.int16, scale=True)
        found += [wide, v2.functional.to_dtype(wide, torch.uint8, scale=True)]
    return shown(found)


def case_functional_on_floats():
    return functional(pixels(3, 20, 28) / 255), functional(pixels(2, 3, 20, 28) / 255)


def case_functional_on_bytes():
    return functional(pixels(3, 20, 28)), functional(picture())


# A value that lies between two levels may be rounded either way, in each pass of a resize.
case_functional_on_bytes.atol = 2


def case_classes():
    found = []
    for T in transforms, v2:
        steps = [
            T.PILToTensor(),
            T.ConvertImageDtype(torch.float32),
            T.Resize(16),
            T.Pad(2),
            T.CenterCrop(15),
            T.Grayscale(3),
            T.GaussianBlur(3, 1.0),
            T.RandomHorizontalFlip(1),
            T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
            T.LinearTransformation(randn(675, 675) / 26, randn(675)),
            T.FiveCrop(5),
        ]
        found += [T.Compose(steps)(picture()), T.ToPILImage()(pixels(3, 4, 5) / 256)]
    return shown(found)


def sample():
    boxes = [[2.0, 3, 12, 15], [10, 1, 27, 9], [5, 5, 5, 5]]
    return {
        "image": tv_tensors.Image(pixels(3, 20, 28) / 255),
        "mask": tv_tensors.Mask(pixels(20, 28) // 64),
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(20, 28)),
        "points": tv_tensors.KeyPoints([[3.0, 4], [20, 11]], canvas_size=(20, 28)),
        "labels": torch.arange(3),
    }


def case_masks_boxes_and_points():
    steps = [
        v2.Resize((13, 40)),
        v2.RandomVerticalFlip(1),
        v2.CenterCrop(16),
        v2.Pad([1, 2]),
        v2.RandomRotation((31, 31)),
        v2.RandomAffine((17, 17), scale=(1.2, 1.2)),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None}),
        v2.Normalize([0.5] * 3, [0.2] * 3),
        v2.ToPureTensor(),
    ]
    found = [step(sample()) for step in steps]
    return shown([found, v2.Compose(steps)(sample())])


def case_what_keeps_the_class():
    found = []
    for x in sample().values():
        found += [x.clone(), x.to(torch.float64), x.to("cpu"), x.detach(), copy.deepcopy(x)]
        found += [pickle.loads(pickle.dumps(x)), x.requires_grad_(False), x.contiguous(), x.cpu()]
        found += [x.float(), x + 1, 2 * x, x[0], torch.stack([x, x]), x.clone().add_(1), list(x)]
        found += [torch.zeros(1).to(x), repr(x).partition("(")[0], x == None]  # noqa: E711
        with tv_tensors.set_return_type("TVTensor"):
            found += [x + 1, torch.ones(()) * x, x[:1], torch.cat([x, x]), x.chunk(2), x.double()]
            found += [torch.zeros_like(x), x.sum()]
    return shown(found)


def case_random_transforms():
    def makers(T):
        return [
            T.RandomResizedCrop(12),
            T.RandomCrop(16, padding=4),
            T.RandomApply([T.RandomHorizontalFlip()]),
            T.RandomChoice([T.RandomVerticalFlip(), T.RandomGrayscale(1)]),
            T.RandomOrder([T.RandomInvert(), T.RandomAutocontrast(), T.RandomEqualize()]),
            T.ColorJitter(0.4, 0.4, 0.4, 0.1),
            T.RandomRotation(30),
            T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 10),
            T.RandomPerspective(p=1),
            T.ElasticTransform(20.0, 2.0),
            T.GaussianBlur(3),
            T.AutoAugment(),
            T.RandAugment(),
            T.TrivialAugmentWide(),
            T.AugMix(),
        ]

    def summary(transform, x):
        """What any draw gives, and that the draws differ."""
        results = [transform(x) for _ in range(12)]
        arrays = [np.asarray(y) for y in results]
        kinds = {(type(y).__name__, a.shape, str(a.dtype)) for y, a in zip(results, arrays)}  # noqa: B905
        assert len({a.tobytes() for a in arrays}) > 1, transform
        assert np.std(arrays) > 0.1 * np.std(np.asarray(x)), transform
        return sorted(kinds)

    torch.manual_seed(0)
    image, floats = pixels(3, 20, 28), pixels(3, 20, 28) / 255
    found = [summary(t, x) for t in makers(transforms) + makers(v2) for x in (image, picture())]
    others = transforms.RandomErasing(1), v2.RandomErasing(1, value="random"), v2.GaussianNoise()
    found += [summary(t, floats) for t in (*others, v2.RandomPhotometricDistort())]
    detection = v2.Compose([v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.ScaleJitter((20, 20))])
    result = detection(sample())
    assert result["image"].shape[1:] == result["mask"].shape == result["boxes"].canvas_size
    return found, [type(x).__name__ for x in result.values()]


def case_mixup_and_cutmix():
    """Each image is filled with its label, so its mean tells what its soft label must be."""
    pairs = [(tv_tensors.Image(torch.full((3, 16, 16), float(k))), k) for k in range(4)]
    found = []
    for mix in v2.MixUp(num_classes=4), v2.CutMix(num_classes=4):
        loader = DataLoader(
            pairs * 4, 4, num_workers=1, collate_fn=lambda b, mix=mix: mix(*default_collate(b))
        )
        mixed = list(loader)
        assert any(labels.max() < 1 for _, labels in mixed)
        for images, labels in mixed:
            found += [labels.sum(1), images.mean((1, 2, 3)) - labels @ torch.arange(4.0)]
    return found


def case_grids_and_saved_images():
    x = randn(5, 3, 6, 7)
    utils.save_image(x, "grid.png", nrow=3, normalize=True)
    utils.save_image(pixels(1, 4, 4) / 255, "grey.png")
    return [
        utils.make_grid(x, 2, pad_value=0.5),
        utils.make_grid(list(x[:, :1]), normalize=True, scale_each=True),
        utils.make_grid(x, normalize=True, value_range=(-1, 1)),
        shown([Image.open("grid.png"), Image.open("grey.png")]),
    ]


# ---- Models ----


def small_models():
    """Each with the side of its input. They are narrow or shallow where the class allows it."""
    m, ten = models, {"num_classes": 10}
    block = m.convnext.CNBlockConfig
    fused, inverted = m.efficientnet.FusedMBConvConfig, m.efficientnet.MBConvConfig
    stages = m.regnet.BlockParams.from_init_params(4, 16, 12.0, 2.0, 8, se_ratio=0.25)
    swin = {"patch_size": [4, 4], "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2]}
    second = {
        "block": m.swin_transformer.SwinTransformerBlockV2,
        "downsample_layer": m.swin_transformer.PatchMergingV2,
    }
    return {
        "resnet": (m.ResNet(m.resnet.BasicBlock, [1] * 4, **ten), 32),
        "resnext": (m.ResNet(m.resnet.Bottleneck, [1] * 4, groups=4, width_per_group=2, **ten), 32),
        "squeezenet": (m.squeezenet1_1(**ten), 48),
        "densenet": (m.DenseNet(4, (2, 2), 8, **ten), 32),
        "googlenet": (m.GoogLeNet(aux_logits=False, init_weights=False, **ten), 32),
        "mobilenet_v2": (m.mobilenet_v2(width_mult=0.25, **ten), 32),
        "mobilenet_v3": (m.mobilenet_v3_small(**ten), 32),
        "shufflenet": (m.shufflenet_v2_x0_5(**ten), 32),
        "mnasnet": (m.mnasnet0_5(**ten), 32),
        "efficientnet": (
            m.EfficientNet([fused(2, 3, 2, 8, 8, 2), inverted(4, 5, 2, 8, 16, 2)], 0.2, **ten),
            32,
        ),
        "regnet": (m.RegNet(stages, **ten), 32),
        "convnext": (m.ConvNeXt([block(8, 16, 2), block(16, None, 1)], **ten), 32),
        "vit": (m.VisionTransformer(32, 8, 2, 2, 16, 32, **ten), 32),
        "swin": (m.SwinTransformer(**swin, window_size=[3, 3], **ten), 32),
        "swin_v2": (m.SwinTransformer(**swin, window_size=[4, 4], **second, **ten), 32),
        "maxvit": (m.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 4, 0.1, **ten), 32),
    }


def case_models():
    """In float64, since in float32 a ReLU near zero now and then takes the other side."""
    found = {}
    for name, (model, side) in small_models().items():
        fill(model.double()).eval()
        for layer in model.modules():
            layer.training = isinstance(layer, torch.nn.BatchNorm2d)
        y = model(randn(3, 3, side, side, dtype=torch.float64))
        torch.nn.functional.cross_entropy(y, torch.arange(3)).backward()
        parts = {key: grad.flatten()[:200] for key, grad in gradients(model).items()}
        found[name] = y, parts, list(model.state_dict()), list(model.buffers())
    return found


def case_native_operators_are_absent():
    if not torch.__version__.endswith("+minigrad"):
        return True
    try:
        torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    except RuntimeError as error:
        return "Couldn't load custom C++ ops" in str(error)
