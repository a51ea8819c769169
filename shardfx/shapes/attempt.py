"""Compile for sizes that vary if every rank can, and else for those of the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from shardfx.runtime.cluster.failures import summary
from shardfx.runtime.cluster.world import World
from shardfx.shapes.domain import Dim, Domain

Built = TypeVar("Built")


def attempt(
    world: World, domain: Domain, build: Callable[[Domain], Built]
) -> tuple[Domain, Built | None, dict[Dim, str]]:
    """The domain to use, what `build` gave for it if that has run, and why some dims could not vary.

    An error is not raised here. If symbols are not to blame, it comes again with the call's own sizes.
    """
    if not domain.leaders:
        return domain, None, {}
    built, refused = None, {}
    with world.roll_call("compiling") as roll:
        try:
            built = build(domain)
        except Warning:  # the user has asked for these to be raised
            raise
        except Exception as error:
            refused = dict.fromkeys(domain.leaders, f"compiling it for any size failed. {summary(error)}")
        pinned = {dim: f"{place} uses its very value." for dim, place in domain.pinned().items()}
        roll.note = [built is not None, [[*dim, reason] for dim, reason in (pinned or refused).items()]]
    refused = {Dim(name, number): reason for _, dims in roll.notes for name, number, reason in dims}
    if all(done for done, _ in roll.notes):
        return domain, built, refused
    return Domain(domain.lengths, {}), None, refused
