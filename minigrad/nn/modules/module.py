"""The base class of layers and models."""

from minigrad.nn._module import Module as Module
