"""Lets a program whose weights have changed take over the code and the packed weights of its predecessor."""
