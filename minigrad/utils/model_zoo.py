"""The older path to `hub.load_state_dict_from_url`."""

from tqdm import tqdm as tqdm  # torchvision takes it from here

from minigrad.hub import load_state_dict_from_url as load_url

__all__ = ["load_url"]
