"""Finds a provider by its name, and chooses among those that are present."""

import importlib
from dataclasses import dataclass

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.options import PROVIDERS, ProviderOptions
from mil2onnx.runtime.providers import other
from mil2onnx.runtime.providers.provider import Provider, ProviderError
from mil2onnx.spelling import find_choice

__all__ = ["Provider", "ProviderError", "automatic", "candidates", "find"]

_PLUGIN_PACKAGE = "onnxruntime-ep-"


@dataclass(frozen=True, kw_only=True)
class ProviderSummary:
    name: str
    ort_name: str
    target: str
    present: bool
    automatic: bool
    cure: str | None  # How to get it, if it is absent.


def find(name: str) -> Provider:
    """A provider by our name for it, or by ONNX Runtime's."""
    if other.short_name(name) in PROVIDERS:
        provider: Provider = importlib.import_module(f"{__name__}.{other.short_name(name)}").PROVIDER
        return provider
    provider = other.Other(name)
    if not provider.ort_name:
        here = listing(summary.name for summary in summaries() if summary.present)
        raise Mil2OnnxError(f"unknown provider '{printable(name)}' (here: {here}); see 'mil2onnx providers'")
    return provider


def known() -> list[Provider]:
    """The providers that have a file of their own, best first."""
    return [find(name) for name in PROVIDERS]


def automatic() -> list[Provider]:
    return [provider for provider in known() if provider.is_automatic()]


def summaries() -> list[ProviderSummary]:
    """Every provider that is installed or registered, and those that we know how to get."""
    from importlib.metadata import distributions

    packages = [(each.name or "").lower().replace("_", "-") for each in distributions()]
    plugins = [name.removeprefix(_PLUGIN_PACKAGE) for name in packages if name.startswith(_PLUGIN_PACKAGE)]
    names = {other.short_name(name) for name in (*other.registered_names(), *plugins, *other.KNOWN)}
    others = [other.Other(name.replace("-", "_")) for name in sorted(names - set(PROVIDERS))]
    return [
        ProviderSummary(
            name=provider.name,
            ort_name=provider.ort_name,
            target=provider.target,
            present=provider.is_present(),
            automatic=provider in automatic(),
            cure=None if provider.is_present() else provider.cure(),
        )
        for provider in known() + others
    ]


def for_target(target: str) -> Provider:
    """The provider that a target is for if it is present, and otherwise the CPU."""
    return next(
        (provider for provider in known() if provider.target == target and provider.is_present()), find("cpu")
    )


def is_auto(ep: str) -> bool:
    return find_choice(ep, ["auto"]) is not None


def candidates(ep: str, options: ProviderOptions | None = None) -> list[Provider]:
    """The providers to try, best first. An option that only one provider takes asks for that provider."""
    chosen = None if is_auto(ep) else find(find_choice(ep, PROVIDERS) or ep)
    for provider in known():
        for name in provider.own_settings:
            if getattr(options, name, None) is not None:
                chosen = chosen or provider
                if name not in chosen.own_settings and not is_auto(ep):
                    raise Mil2OnnxError(f"`{name}` is for the {provider.name} provider")
    return [chosen] if chosen else automatic()
