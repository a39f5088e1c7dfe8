"""Tables and lists that name image files: finding them, their columns, and their files."""
