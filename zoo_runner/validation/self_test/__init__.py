"""`zoo doctor --card`: each op on a card beside `emu`, repeated steps, and some kernels' times."""
