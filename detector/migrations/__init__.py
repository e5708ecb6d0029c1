"""All code for what older releases stored. Each module serves one kind of file."""
