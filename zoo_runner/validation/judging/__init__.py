"""How it is judged: the error of each stage, and its limit."""
