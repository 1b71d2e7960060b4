"""Modules, optimizers, tensors and values, to flat entries and back."""
