"""Predicts a config's memory and step time from first principles. docs/accuracy.md has the method."""
