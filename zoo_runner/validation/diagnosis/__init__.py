"""Where the fault is: from a wrong stage to the wrong op."""
