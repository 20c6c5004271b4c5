"""Events of a fit, written for TensorBoard."""
