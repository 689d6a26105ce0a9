"""The functions on tensors, by family. Most are composed of the native ones."""
