"""Tracing one call of a function, and replaying the trace where it fits another."""

from minigrad._observing import trust

trust.declare(__name__, trust.TRUSTED)
