"""Text in, dataset out."""
