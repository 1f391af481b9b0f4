"""Many solutions at once: reading them, judging them into a run folder, and reporting on it."""
