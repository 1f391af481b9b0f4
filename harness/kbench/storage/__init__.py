"""What kbench keeps on disk: runs, locks and the cache."""
