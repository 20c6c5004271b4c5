"""The steps of a fit as events: history, callbacks, progress and TensorBoard."""
