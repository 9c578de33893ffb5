"""From files to `mil` objects. Every form of a model gives the same program."""
