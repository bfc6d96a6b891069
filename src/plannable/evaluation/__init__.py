"""Goal suites, the closed-loop runner and statistics."""
