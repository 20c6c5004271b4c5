"""Binning, split rules, the grower and packed trees, shared by every tree model."""
