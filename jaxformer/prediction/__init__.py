"""`predict`: a model's outputs for each row of a file, written beside the file's own columns."""
