"""From a finished graph to checked files on disk."""
