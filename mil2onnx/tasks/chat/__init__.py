"""Chat with a language model: its template, its KV cache, and the choice of each token."""
