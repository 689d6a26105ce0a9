import einops
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce
from sides import fill, gradients, randn


def case_functions():
    x = randn(2, 3, 4, 6).requires_grad_()
    packed, shapes = einops.pack([x, x[:, 0]], "b * w")
    results = [
        einops.rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=3),
        *(einops.reduce(x, "b c h w -> c b", kind) for kind in ("mean", "max", "min", "prod")),
        einops.repeat(x, "b c h w -> b (c 2) h w k", k=2),
        einops.einsum(x, x, "b c h w, b d h w -> b c d"),
        *einops.unpack(packed, shapes, "b * w"),
    ]
    return results, torch.autograd.grad(sum(y.sin().sum() for y in results), x)


def case_layers_under_compile():
    model = torch.nn.Sequential(
        Rearrange("b c h w -> b (h w) c"),
        EinMix("b t c -> b t d", weight_shape="c d", bias_shape="d", c=3, d=5),
        Reduce("b t d -> b d", "mean"),
    )
    compiled = torch.compile(fill(model), backend="eager")
    (y := compiled(randn(2, 3, 4, 4))).square().sum().backward()
    return y, gradients(model)
