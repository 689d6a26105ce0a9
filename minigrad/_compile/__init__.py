"""`minigrad.compile`: trace a function once, and replay it for as long as that is right."""

from minigrad._observing import trust

trust.declare(__name__, trust.TRUSTED)
