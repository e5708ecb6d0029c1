"""The public ops, by family. Each module checks its arguments, calls the core and registers its op."""
