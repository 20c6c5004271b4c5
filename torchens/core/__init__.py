"""What every estimator shares: the base class, settings, threads, metrics and saving."""
