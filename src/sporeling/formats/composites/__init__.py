"""Operators that several formats have, each written once in terms of ours. Nothing here knows a file format."""
