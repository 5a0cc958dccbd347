"""Build scripts for the wheel and the shipped weights. They are not part of the wheel."""
