"""The models behind the committed fixtures, and ways to take a saved model apart.

`python -m static.saved_models`, run in tests/, wrote the newest. None is ever written again: a
new version of a format gets files of its own.
"""

import json
import math
from pathlib import Path

import minigrad as mg
from minigrad import lr, nn, optim, static
from minigrad._serialization import save_safetensors
from minigrad.nn import functional as F

FIXTURES = Path(__file__).parents[1] / "fixtures"

UNARY = (
    "abs acos asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor "
    "frac lgamma log log10 log1p log2 neg relu round rsqrt sigmoid sign sin sinh sqrt square tan "
    "tanh trunc"
)
ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu relu6 silu softplus"
BINARY = "add atan2 div floor_divide fmod logaddexp maximum minimum mul pow remainder sub"


def elementwise(x):
    a, b = x.sigmoid(), x.exp()
    floats = [getattr(mg, name)(a) for name in UNARY.split()]
    floats += [getattr(F, name)(x) for name in ACTIVATIONS.split()]
    floats += [getattr(mg, name)(a, b) for name in BINARY.split()]
    floats += [(b + 1).acosh(), F.gelu(x, approximate="tanh"), F.relu6(x * 9, inplace=True)]
    floats += [x.clamp(-0.5, 0.5), a.lerp(b, 0.3), F.prelu(x, mg.tensor([0.2])), a.where(x < 0, b)]
    floats += [F.huber_loss(a, b, reduction="none"), F.glu(mg.cat([x, a], 1))]
    floats += [F.leaky_relu(x * 2, inplace=True)]
    floats += [F.binary_cross_entropy_with_logits(x, a, reduction="none")]
    return mg.stack(floats), ((x <= 0.5) & (x != a)) | ((x == a) ^ (a < b))


def arranging(x, labels):
    y = x.clone()
    y[:, ::2] = x[:, :1].expand(-1, 2)
    y[mg.arange(x.shape[0]), labels] = 7
    mg._assert((labels < 4).all(), "a label is too large")
    return [
        y.t().contiguous().view(-1)[1:].unfold(0, 2, 3).reshape(-1),
        (x @ x.t()).diagonal() / x.shape[0],
        x.flip(1).cumsum(1)[-1].detach() + x.prod(0) + x.amax(0) + x.amin(0) + x.softmax(1).sum(0),
        x.argmax(1) + x.argmin(1) + mg.searchsorted(x.sort(1).values, x)[:, 0],
        F.cross_entropy(x, labels),
    ]


def drawing(x):
    noise = mg.rand(x.shape[0], 4) + mg.randn(4) + mg.randint(5, (4,)) + mg.randperm(4)
    return F.dropout(x, 0.5) + noise


def branching(x):
    def step(y, n):
        return mg.cond(n % 2 == 0, lambda: y * x.mean(), lambda: y + x), n + 1

    return mg.while_loop(lambda y, n: n < x.shape[0], step, [x, mg.tensor(0)])[0]


def differentiating(x, layer):
    x = x.clone().detach_().requires_grad_()
    (slope,) = mg.autograd.grad(branching(layer(x).tanh()).sum(), x, create_graph=True)
    return mg.autograd.grad(slope.square().sum(), x)[0]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(1, 2, 3, padding=1),
            nn.BatchNorm2d(2),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ConvTranspose2d(2, 2, 2, stride=2),
            nn.AvgPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.cell, self.norm, self.linear = nn.LSTMCell(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, images, x):
        heads = self.norm(self.cell(x)[0])[None, None]
        return self.images(images), F.scaled_dot_product_attention(heads, heads, heads)


def everything():
    """A function that uses every primitive that a file can hold."""
    layers = Layers()

    def model(x, labels, images):
        parts = elementwise(x), arranging(x, labels), drawing(x), layers(images, x)
        return *parts, differentiating(x, layers.linear)

    return layers, model


def with_options(x, labels, images):
    """Other values of the attributes, all different, so that a fixture pins their meanings."""
    kernel, rows = mg.arange(24.0).view(4, 1, 2, 3).sin(), x[0]
    wide = F.conv2d(images, kernel, rows, (2, 1), (3, 4), (1, 2))
    heads = x[None, None]
    modes = "area", "nearest", "nearest-exact", "bilinear", "bicubic"
    return [
        F.conv2d(wide, kernel.view(4, 2, 3, 1), None, (1, 3), (0, 1), (2, 1), groups=2),
        F.conv_transpose2d(wide, kernel, None, (2, 1), (1, 2), (1, 0), 2, (1, 3))[..., :4, :4],
        F.max_pool2d(wide, (4, 3), (3, 2), (2, 0), (1, 2), return_indices=True),
        [F.avg_pool2d(images, (4, 3), (3, 2), (2, 1), True, pad) for pad in (False, True)],
        F.avg_pool2d(images, 2, divisor_override=3),
        [F.interpolate(images, (3, 5), mode=mode) for mode in modes],
        F.interpolate(images, (3, 5), mode="bilinear", align_corners=True),
        F.batch_norm(x, None, None, rows, rows.exp(), True, eps=0.5),
        F.batch_norm(x, rows, rows.exp(), rows.sin(), rows.cos(), eps=0.5),
        [F.rms_norm(x, [4], rows, 0.5), F.layer_norm(images, [1, 7, 4], eps=0.5)],
        F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True, scale=2),
        F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), x[:, :3]),
        [F.nll_loss(x, labels, rows.exp(), ignore_index=3, reduction=r) for r in ("none", "sum")],
        [x.cumprod(0), x.topk(2), x.kthvalue(3), x.argmax(0, True), x.amax(1, True)],
        mg.searchsorted(x.sort(1).values, x, right=True),
        [x.scatter_add(1, labels[:, None], x), x.index_select(1, labels), x[:, labels - 4]],
        [x.diagonal(1, 1, 0), x[:, 1::2], images.permute(2, 0, 3, 1).flatten(), x.half()],
        [mg.arange(2, 9, 3), mg.randint(3, 9, (4,)), F.dropout(x, 0.25)],
        [x.clone().uniform_(2, 5), x.clone().normal_(2, 5)],
        [F.softplus(x, 2, 1), F.elu(x, 2), F.celu(x, 2), F.hardtanh(x, -0.2, 0.6)],
    ]


def measuring(x):
    """Each statistic, and the primitives that came with them."""
    counts, holes = (x * 9).to(mg.int8), x.where(x > 0, math.nan)
    return [
        [x.sum(0, dtype=mg.float64), holes.nansum(1), mg.var_mean(x, 0), x.std(1, correction=0.5)],
        [x.norm(3, 1, True), x.half().amax(0), x.half().mean(), F.normalize(x), x.logsumexp(1)],
        [holes.nanmean(1)],
        [counts.sum(0), counts.prod(1), counts.count_nonzero(1), F.cross_entropy(x, x.softmax(1))],
    ]


def inputs(batch, height=5):
    x, images = mg.randn(batch, 4), mg.randn(batch, 1, height, 4)
    return {"x": x, "labels": mg.randint(4, (batch,)), "images": images}


def flat(tree):
    return [tree] if isinstance(tree, mg.Tensor) else [x for item in tree for x in flat(item)]


def run(path, feed):
    program, _, fetches = static.load_inference_model(path, static.Executor())
    return static.Executor().run(program, feed, fetches, return_numpy=False)


def opened(path):
    """The content of a model's file, and its graph."""
    content = mg.load(path)
    return content, json.loads(content["graph"])


def rewrite(path, content, graph):
    save_safetensors({**content, "graph": json.dumps(graph).encode()}, path)


def instructions(block):
    for at in block["code"]:
        yield at
        for body in at.get("bodies", ()):
            yield from instructions(body)


class Training:
    """A program with every kind of state."""

    def __init__(self, width=3, optimizer=optim.Adam):
        self.main, self.startup = static.Program(), static.Program()
        with static.program_guard(self.main, self.startup):
            x = static.data("x", [None, 2])
            self.model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(0.2))
            self.gain = nn.Parameter(mg.rand(()))
            self.steps = static.create_global_var([], 0, "int64", name="steps")
            self.total = static.create_global_var([], 0.0, "float32")
            self.scores = self.model(x) * self.gain
            self.loss = (self.scores - 1).square().mean()
            self.test = self.main.clone(for_test=True)
            self.decay = lr.PiecewiseDecay([2, 4], [0.1, 0.05, 0.01])
            self.optimizer = optimizer([*self.model.parameters(), self.gain], lr=self.decay)
            self.optimizer.minimize(self.loss)
            self.steps += 1
            self.total += self.loss.detach()

    def train(self, steps):
        feed = {"x": mg.arange(12.0).view(6, 2).sin()}
        fetches = [self.loss, self.total, self.steps]
        rows = [static.Executor().run(self.main, feed, fetches) for _ in range(steps)]
        return [[x.item() for x in row] for row in rows]


class Turns:
    """A compiled step with every kind of state, whose traces use different parts of that."""

    def __init__(self):
        later, early = (nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.2)) for _ in range(2))
        first, second = optim.Adam(early.parameters()), optim.SGD(later.parameters(), 0.1, 0.9)
        self.scheduler = optim.lr_scheduler.StepLR(second, 2, 0.5)
        scaler, generator = mg.GradScaler(growth_interval=1), mg.Generator()
        shift, scale = mg.rand(2, requires_grad=True), mg.rand(2, requires_grad=True)
        average, total = mg.zeros(()), mg.zeros(())

        @mg.compile
        def step(turn):
            nonlocal average
            x = mg.randn(4, 2, generator=generator)
            scores = later(early(x * scale + shift)) if turn else early(later((x + shift) * scale))
            scaler.scale(loss := scores.square().mean()).backward()
            if turn:
                scaler.step(optimizer := first if turn == 1 else second)
                scaler.update()
                optimizer.zero_grad()
            average = average / 2 + loss.detach()
            return average + total.add_(loss.detach())

        self.step, self.scaler = step, scaler

    def train(self, start, stop):
        rows = []
        for n in range(start, stop):
            rows.append([self.step(n % 3).item(), self.scaler.get_scale()])
            self.scheduler.step()
        return rows


if __name__ == "__main__":  # writes the fixture of the newest format of models
    mg.manual_seed(0)
    (layers, model), feed = everything(), inputs(3, height=7)

    def whole(x, labels, images):
        return model(x, labels, images), with_options(x, labels, images), measuring(x)

    examples, axes = list(feed.values()), {name: [] for name in feed}
    static.save_inference_model(
        FIXTURES / "model-2.safetensors", examples, whole, dynamic_axes=axes
    )
    layers.eval()
    mg.manual_seed(1)
    results = [x.detach() for x in flat(whole(**feed))]
    mg.save({"feed": feed, "results": results}, FIXTURES / "model-2-expected.safetensors")
