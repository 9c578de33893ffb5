"""Finds a provider by its name, and chooses among those that are present."""

import importlib

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import PROVIDERS
from mil2onnx.runtime.providers.provider import Provider, ProviderError, RunSettings

__all__ = ["Provider", "ProviderError", "RunSettings", "candidates", "fallback", "find", "known", "present"]


def find(name: str) -> Provider:
    provider: Provider = importlib.import_module(f"{__name__}.{name}").PROVIDER
    return provider


def known() -> list[Provider]:
    """Best first."""
    return [find(name) for name in PROVIDERS]


def present() -> list[Provider]:
    return [provider for provider in known() if provider.is_present()]


def fallback() -> Provider:
    return find(PROVIDERS[-1])


def candidates(settings: RunSettings) -> list[Provider]:
    """The providers to try, best first. A setting that only one provider takes asks for that provider."""
    chosen = None if settings.ep == "auto" else find(settings.ep)
    for provider in known():
        for setting in provider.own_settings:
            if getattr(settings, setting) is not None:
                chosen = chosen or provider
                if setting not in chosen.own_settings and settings.ep != "auto":
                    raise Mil2OnnxError(f"--{setting.replace('_', '-')} is for the {provider.name} provider")
    if chosen is None:
        return present()
    return [chosen, fallback()] if settings.allow_fallback and not chosen.is_fallback else [chosen]
