"""A model bound to a platform: launching, fusing, overrides, tilings and captured graphs."""
