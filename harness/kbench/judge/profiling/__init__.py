"""Whose kernels ran."""
