"""Searches for faults with seeded random inputs. Not part of the installed package."""
