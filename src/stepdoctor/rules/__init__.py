"""Facts in, findings out. One folder a family, one file a rule; they are found by being there."""

import pkgutil
from functools import cache
from importlib import import_module

from stepdoctor.rules.rule import Rule


@cache
def all_rules() -> dict[str, type[Rule]]:
    """Every rule by name, in the order of family and name."""
    found = {}
    for family in pkgutil.iter_modules(__path__, f"{__name__}."):
        if family.ispkg:
            for entry in pkgutil.iter_modules(
                import_module(family.name).__path__, f"{family.name}."
            ):
                for member in vars(import_module(entry.name)).values():
                    if (
                        isinstance(member, type)
                        and issubclass(member, Rule)
                        and member.__module__ == entry.name
                    ):
                        found[member.name] = member
    return found
