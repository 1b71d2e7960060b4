"""Converts between a model's state dict and the layout in which its library publishes it.

The conversions come from the installed transformers and PEFT. Neither is imported unless the caller has.
"""
