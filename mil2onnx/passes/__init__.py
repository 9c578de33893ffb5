"""Graph rewrites. Each is a small rule; `targets` says which run, and in what order."""
