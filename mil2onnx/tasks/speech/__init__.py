"""Speech to text: what the layouts for `transcribe` share."""
