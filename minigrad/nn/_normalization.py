from minigrad.nn._layers import BatchNorm1d, BatchNorm2d
