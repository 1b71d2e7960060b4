"""The built-in backends: ordinary plugins, registered by entry point."""
