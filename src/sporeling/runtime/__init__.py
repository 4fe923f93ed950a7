"""Runs programs, and keeps the cache. A warm start comes through here, so these modules import very little."""
