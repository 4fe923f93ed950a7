"""One model for many callers: a `Runner` on one machine, and Ray beyond it."""
