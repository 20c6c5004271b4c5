"""Single models, of use alone and as members of an ensemble."""
