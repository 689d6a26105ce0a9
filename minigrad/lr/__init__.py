"""Learning-rate schedules. Pass one as an optimizer's `lr`, and each update moves it on."""

from minigrad.lr._decay import LearningRateDecay
from minigrad.lr._schedules import CosineAnnealingDecay, PiecewiseDecay

__all__ = ["CosineAnnealingDecay", "LearningRateDecay", "PiecewiseDecay"]
