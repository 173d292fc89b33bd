"""Tensor operations: `reference` defines each one, and the folders beside it do them faster on some device."""
