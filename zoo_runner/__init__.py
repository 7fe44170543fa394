"""Run any plugin on any platform. Nothing here is public but what `zoo_core` forwards."""
