"""Tables, targets and weights as they come, turned into tensors once per fit."""
