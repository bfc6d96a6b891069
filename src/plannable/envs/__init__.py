"""Built-in environments, and collection from them."""
