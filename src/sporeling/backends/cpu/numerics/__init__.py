"""Arithmetic on generated values: the primitives of formulas, and conversions between types."""
