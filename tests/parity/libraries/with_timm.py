import timm
import torch
from sides import fill, gradients, randn


def compared(name, size=32, **options):
    model = fill(timm.create_model(name, num_classes=3, **options).double())
    (y := model(randn(2, 3, size, size, dtype=torch.float64))).sin().sum().backward()
    return y, {name: x.flatten()[:50] for name, x in gradients(model).items()}


def case_pretrained():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).double().eval()
    (y := model(randn(1, 3, 64, 64, dtype=torch.float64))).logsumexp(1).backward()
    return y, model.conv1.weight.grad


def case_pretrained_with_other_channels_and_classes():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=0)
    return model.double().eval()(randn(1, 1, 32, 32, dtype=torch.float64))


def case_vision_transformer():
    return compared("vit_tiny_patch16_224", img_size=32, depth=2)


def case_swin():
    sizes = dict(img_size=32, window_size=4, embed_dim=12, depths=(2, 2), num_heads=(2, 2))
    return compared("swin_tiny_patch4_window7_224", **sizes, drop_path_rate=0.0)


def case_convnext():
    return compared("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32))


def case_efficientnet():
    return compared("test_efficientnet", 64, pad_type="same")


def case_mobilenet():
    return compared("mobilenetv3_small_050", 64)


def case_mixer():
    return compared("mixer_s32_224", 64, img_size=64)
