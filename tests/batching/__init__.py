"""Tests of --batch."""
