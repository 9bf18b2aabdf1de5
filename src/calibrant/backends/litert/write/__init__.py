"""Writes a plan into a graph."""
