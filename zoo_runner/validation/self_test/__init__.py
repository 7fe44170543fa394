"""`zoo doctor --card`: each op on a card beside `emu`, and the calibration kernels' times."""
