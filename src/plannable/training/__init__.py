"""One training loop, its objectives, and the fitting of a frozen model."""
