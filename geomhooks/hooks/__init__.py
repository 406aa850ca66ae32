"""Hook modules, and `attach`, which plugs them into a model."""
