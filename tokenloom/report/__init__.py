"""A run or a dataset as one HTML page that needs no script, no other file and no TensorFlow."""
