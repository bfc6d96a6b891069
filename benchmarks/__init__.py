"""Measurements for the docs. `make bench` runs the timings."""
