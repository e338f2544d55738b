"""Dataset in, model out."""
