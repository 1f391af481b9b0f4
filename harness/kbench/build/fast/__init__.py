"""The quick routes, which `stock=True` switches off. Each falls back to the stock build."""
