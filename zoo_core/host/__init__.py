"""What zoo needs of the machine that it runs on: a cache folder, files, memory and progress."""
