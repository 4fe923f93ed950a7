"""Damaged files for each of our parsers. Each must run, or be refused with a `sporeling.Error`."""
