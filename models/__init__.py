"""Small example models of our own, and recipes that export real ones. Not installed."""
