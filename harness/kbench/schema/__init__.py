"""What goes into an evaluation and what comes out. No torch here, and no files."""
