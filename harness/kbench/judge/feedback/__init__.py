"""Words on what went wrong. Nothing here changes a status."""
