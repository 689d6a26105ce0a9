import copy
import pickle

import torch
import torchmetrics as tm
from sides import IS_MINIGRAD, randn

LABELLED = """Accuracy AUROC AveragePrecision CalibrationError CohenKappa ConfusionMatrix F1Score
HammingDistance HingeLoss JaccardIndex MatthewsCorrCoef Precision PrecisionRecallCurve Recall ROC
Specificity StatScores""".split()  # noqa: SIM905
NUMERIC = """ConcordanceCorrCoef ExplainedVariance KendallRankCorrCoef LogCoshError
MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogError PearsonCorrCoef
R2Score RelativeSquaredError SpearmanCorrCoef SymmetricMeanAbsolutePercentageError
TweedieDevianceScore WeightedMeanAbsolutePercentageError""".split()  # noqa: SIM905


def epoch(metric, batches):
    """The value and gradient of each batch, the value of all, and that after a reset."""
    found = []
    for first, *others in batches:
        first = first.clone().requires_grad_(first.is_floating_point())
        found.append(value := metric(first, *others))
        if getattr(metric, "is_differentiable", False) and value.requires_grad:
            found.append(torch.autograd.grad(value.sum(), first))
    found.append(metric.compute())
    metric.reset()
    metric.update(*batches[0])
    return found, metric.compute()


def classes(count=3):
    return [(randn(24, 4), randn(24, 4).argmax(1)) for _ in range(count)]


def case_binary():
    batches = [(randn(24).sigmoid(), (randn(24) > 0).long()) for _ in range(3)]
    return {name: epoch(getattr(tm, name)(task="binary"), batches) for name in LABELLED}


def case_multiclass():
    batches, task = classes(), {"task": "multiclass", "num_classes": 4}
    metrics = {name: getattr(tm, name)(**task) for name in LABELLED}
    metrics["top"] = tm.Accuracy(**task, top_k=2, average="macro", ignore_index=0)
    metrics["binned"] = tm.AUROC(**task, thresholds=10)
    metrics["by class"] = tm.ClasswiseWrapper(tm.Recall(**task, average=None))
    metrics["sum"] = tm.Accuracy(**task) + 2 * tm.F1Score(**task, average="weighted")
    return {name: epoch(metric, batches) for name, metric in metrics.items()}


def case_multilabel():
    batches = [(randn(24, 3), (randn(24, 3) > 0).long()) for _ in range(3)]
    names = sorted({*LABELLED, "ExactMatch"} - {"CalibrationError", "CohenKappa", "HingeLoss"})
    return {x: epoch(getattr(tm, x)(task="multilabel", num_labels=3), batches) for x in names}


def case_regression():
    batches = [(randn(24).exp(), randn(24).exp()) for _ in range(3)]
    rows = [(randn(6, 4).softmax(1), randn(6, 4).softmax(1)) for _ in range(3)]
    found = {name: epoch(getattr(tm, name)(), batches) for name in NUMERIC}
    return found, [epoch(kind(), rows) for kind in (tm.CosineSimilarity, tm.KLDivergence)]


def case_aggregation():
    kinds = tm.CatMetric, tm.MaxMetric, tm.MeanMetric, tm.MinMetric, tm.SumMetric, tm.RunningMean
    return [epoch(kind(), [(randn(5),) for _ in range(3)]) for kind in kinds]


def case_images_and_text():
    images = [(randn(2, 3, 16, 16).sigmoid(), randn(2, 3, 16, 16).sigmoid()) for _ in range(2)]
    kinds = tm.image.PeakSignalNoiseRatio, tm.image.StructuralSimilarityIndexMeasure
    tokens = [(randn(2, 5, 7), randn(2, 5, 7).argmax(2)) for _ in range(2)]
    found = [epoch(kind(data_range=1.0), images) for kind in kinds]
    return found, epoch(tm.text.Perplexity(), tokens), tm.text.WordErrorRate()(["a b"], ["a c"])


def case_collection():
    kinds = tm.Accuracy, tm.Precision, tm.Recall, tm.AUROC
    collection = tm.MetricCollection([kind(task="multiclass", num_classes=4) for kind in kinds])
    other = collection.clone(prefix="val_")
    for batch in classes():
        other.update(*batch)
    return epoch(collection, classes()), other.compute(), other.compute_groups


def case_in_the_trainer():
    """Our Trainer logs what a plain loop computes under PyTorch."""
    batches, task = classes(), {"task": "multiclass", "num_classes": 4}
    metrics = tm.MetricCollection([kind(**task) for kind in (tm.Accuracy, tm.F1Score, tm.AUROC)])
    if not IS_MINIGRAD:
        steps = [{f"{k}_step": x.item() for k, x in metrics(*batch).items()} for batch in batches]
        whole = {k: x.item() for k, x in metrics.compute().items()}
        rows = [*steps, {f"val_{k}": x for k, x in whole.items()}]
        return [[*rows, {f"{k}_epoch": x for k, x in whole.items()}] * 2] * 2

    class Model(torch.train.TrainModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.of_training, self.of_validation = metrics.clone(), metrics.clone(prefix="val_")

        def training_step(self, batch, index):
            self.of_training(*batch)
            self.log_dict(self.of_training, on_epoch=True)
            return self.weight * batch[0].sum()

        def validation_step(self, batch, index):
            self.of_validation.update(*batch)
            self.log_dict(self.of_validation)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Rows(torch.train.Logger, list):
        def log_metrics(self, metrics, step=None):
            self.append({name: x for name, x in metrics.items() if name != "epoch"})

    found = []
    for mode in "eager", "static":
        options = {"max_epochs": 2, "log_every_n_steps": 1, "enable_checkpointing": False}
        torch.train.Trainer(mode=mode, logger=[rows := Rows()], **options).fit(
            Model(), batches, torch.utils.data.DataLoader(batches, None)
        )
        found.append(list(rows))
    return found


def case_state():
    def make():
        metrics = tm.MetricCollection([tm.MeanSquaredError(), tm.SpearmanCorrCoef()])
        metrics.persistent(True)
        return torch.nn.ModuleDict({"metrics": metrics})

    source, target = make(), make()
    source["metrics"].update(randn(9), randn(9))
    keys = target.load_state_dict(state := source.state_dict())
    copies = target, copy.deepcopy(source), pickle.loads(pickle.dumps(source)), source.double()
    return state, keys, [each["metrics"].compute() for each in copies]
