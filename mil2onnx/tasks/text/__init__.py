"""Text in, for encoders: embeddings, labels and entities."""
