"""What the reference says: its stored outputs, and its own rounding error."""
