"""Describes what stays fixed in a study: the model, GPUs, batch, precision and installed software."""
