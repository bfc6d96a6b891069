"""One reader per foreign format."""
