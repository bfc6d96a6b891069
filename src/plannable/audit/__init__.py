"""One file per check, each returning a finding."""
