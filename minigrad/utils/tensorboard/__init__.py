"""TensorBoard's event files, written through tensorboardX from the extra `tensorboard`."""

from minigrad.utils.tensorboard.writer import FileWriter, SummaryWriter

__all__ = ["FileWriter", "SummaryWriter"]
