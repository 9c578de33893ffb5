"""Forecasts of which nodes a provider takes, and the facts that they rest on."""
