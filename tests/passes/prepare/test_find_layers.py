import pytest

from shardfx.passes.prepare.find_layers import plan_layers


def modules(*prefixes, parts=("attention.q", "attention.k", "mlp.up")):
    return {f"{prefix}.{part}": 10 for prefix in prefixes for part in parts}


@pytest.mark.parametrize(
    "names",
    [
        ("model.layers.0", "model.layers.1"),
        ("layer_0", "layer_1"),
        ("first", "second"),
        ("1.0", "1.1", "1.2"),
    ],
    ids=["numbered", "suffixed", "named", "a stack in a sequence"],
)
def test_repeated_modules_are_layers_whatever_their_names(names):
    assert plan_layers(modules(*names) | {"head": 5}) == set(names)


def test_twin_towers_are_not_layers_but_their_layers_are():
    names = [f"{tower}.blocks.{index}" for tower in ("text", "image") for index in range(2)]
    assert plan_layers(modules(*names)) == set(names)


def test_a_layer_with_numbered_parts_stays_whole():
    counts = modules("block.0.layer.0", "block.1.layer.0") | modules(
        "block.0.layer.1", "block.1.layer.1", parts=["wi"]
    )
    assert plan_layers(counts) == {"block.0", "block.1"}
