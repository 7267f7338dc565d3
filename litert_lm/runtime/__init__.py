"""Turns requests for tokens into steps of an executor."""
