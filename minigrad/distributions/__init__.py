"""Probability distributions. They trace, so their arguments are validated when a program runs."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.distributions.bernoulli import Bernoulli
from minigrad.distributions.beta import Beta
from minigrad.distributions.categorical import Categorical
from minigrad.distributions.distribution import Distribution
from minigrad.distributions.independent import Independent
from minigrad.distributions.kl import kl_divergence, register_kl
from minigrad.distributions.normal import Normal
from minigrad.distributions.uniform import Uniform

__all__ = [
    "Bernoulli", "Beta", "Categorical", "Distribution", "Independent", "Normal", "Uniform",
    "kl_divergence", "register_kl",
]  # fmt: skip


_explain_in_module(__name__)
