"""Copies of a model that are optimised for inference. They wrap the plain code from outside."""
