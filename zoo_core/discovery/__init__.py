"""From entry points to the plugin that owns a model. It imports neither torch nor pypto."""
