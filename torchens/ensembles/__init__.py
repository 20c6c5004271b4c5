"""The ensembles, one method to a file."""
