"""Learning-rate schedules. Pass one as an optimizer's `lr`, and each update moves it on."""

from minigrad.lr._decay import LearningRateDecay as LearningRateDecay
from minigrad.lr._schedules import AnnealingDecay as AnnealingDecay
from minigrad.lr._schedules import CosineAnnealingDecay as CosineAnnealingDecay
from minigrad.lr._schedules import CosineAnnealingWarmRestarts as CosineAnnealingWarmRestarts
from minigrad.lr._schedules import CosineDecay as CosineDecay
from minigrad.lr._schedules import CyclicDecay as CyclicDecay
from minigrad.lr._schedules import ExponentialDecay as ExponentialDecay
from minigrad.lr._schedules import InverseTimeDecay as InverseTimeDecay
from minigrad.lr._schedules import LambdaDecay as LambdaDecay
from minigrad.lr._schedules import LinearWarmup as LinearWarmup
from minigrad.lr._schedules import MultiStepDecay as MultiStepDecay
from minigrad.lr._schedules import NaturalExpDecay as NaturalExpDecay
from minigrad.lr._schedules import NoamDecay as NoamDecay
from minigrad.lr._schedules import OneCycleDecay as OneCycleDecay
from minigrad.lr._schedules import PiecewiseDecay as PiecewiseDecay
from minigrad.lr._schedules import PolynomialDecay as PolynomialDecay
from minigrad.lr._schedules import ReduceOnPlateau as ReduceOnPlateau
from minigrad.lr._schedules import SequentialDecay as SequentialDecay
from minigrad.lr._schedules import StepDecay as StepDecay
from minigrad.lr._schedules import WarmupStableDecay as WarmupStableDecay
