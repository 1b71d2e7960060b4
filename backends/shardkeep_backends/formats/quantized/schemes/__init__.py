"""The built-in dequantizers: one module for each `quant_method`."""
