"""Scripts composed at random end with the bits of stock PyTorch however they are killed, or are refused by name."""

import os
import random
from collections import Counter, defaultdict

import pytest
from recipes import cook, draw
from scripts import WAYS, SavedRarely, Stock, assert_same, quick_searches, run, survive  # noqa: F401

import optstate

LONG = os.environ.get("OPTSTATE_LONG") == "1"
SEEDS = range(int(os.environ.get("OPTSTATE_FIRST_SEED", 2)), int(os.environ.get("OPTSTATE_SEEDS", 40 if LONG else 6)))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def plans(places, seed):
    """Yields where to kill one run, and how often: in every iteration once, twice or three times."""
    rng, iterations = random.Random(seed), defaultdict(list)
    for kind, number in places:
        iterations[kind if kind in ("opening", "closing") else "batch", number].append((kind, number))
    chosen = [rng.choice(within) for within in iterations.values()]
    yield {place: rng.choice((1, 1, 2, 3)) for place in chosen}
    for place in chosen if LONG else ():  # A process that has run for a while knows more than one that has not.
        yield {place: rng.choice((1, 2, 3))}


@pytest.mark.timeout(0 if LONG else 300)
@pytest.mark.parametrize("kind", [*WAYS, SavedRarely])
def test_a_killed_script_ends_the_same_or_is_refused(client, name, kind):
    outcomes, wrong = Counter(), []
    for seed in SEEDS:
        recipe, stock = draw(seed), Stock()
        expected = run(cook, stock, recipe=recipe)
        for number, kills in enumerate(plans(stock.places, seed)):
            session = f"{name}-{seed}-{number}"
            try:
                assert_same(survive(cook, kind, client, session, kills, recipe=recipe), expected)
                outcomes["same"] += 1
            except Exception as error:
                is_named = isinstance(error, optstate.Unsupported) and "attach any generator" in str(error)
                if is_named and recipe["loader"] == "hidden noise":
                    outcomes["refused"] += 1
                else:
                    wrong.append(f"seed {seed}, {recipe}, killed at {kills}: {error!r:.300}")
            outcomes["kills"] += sum(kills.values())
            client.delete(session)
    print(f"{kind.__name__}: {dict(outcomes)}, wrong: {len(wrong)}")
    assert not wrong, "\n\n".join(wrong[:8])
    assert outcomes["same"] > outcomes["refused"]
