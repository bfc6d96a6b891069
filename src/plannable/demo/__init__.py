"""The whole job, from nothing to a report, for each built-in environment."""
