"""Episodes, the store, window sampling and one reader per format."""
