import pytest

from shardfx.compiler.errors import SpecError
from shardfx.compiler.spec import match_layouts, parse, parse_pattern

TP, ROWS = (("tp",),), (("tp",), ())
TIED = {"embed.weight": ("embed.weight", "head.weight")}


def match(lines, values, **options):
    return match_layouts(parse(f"mesh tp=2\n{lines}").params, values, "parameter", **options)


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("a.*", "a.b", True),
        ("a.*", "a.b.c", False),
        ("a.*", "a", False),
        ("a.**", "a", True),
        ("**.b", "b", True),
        ("**.b", "ab", False),
        ("a.**.b.c", "a.b.b.c", True),
        ("*_proj", "q_proj", True),
        ("{a,b{1,2}}.w", "b2.w", True),
        ("{a,b}.w", "ab.w", False),
        ("w{,.0}", "w", True),
        ("a[0]?", "a[0]?", True),
        ("a[0]?", "a0x", False),
    ],
)
def test_patterns(pattern, name, matches):
    assert parse_pattern(pattern).matches(name) == matches


def test_patterns_that_make_backtracking_explode_still_finish():
    assert not parse_pattern("*a" * 100 + "b").matches("a" * 300)
    assert not parse_pattern("**.a." * 100 + "b").matches(".".join("a" * 300))


def test_a_pattern_that_matches_nothing_suggests_the_nearest_names():
    names = {f"model.layers.0.self_attn.{letter}_proj.weight": (4, 4) for letter in "kqvo"}
    with pytest.raises(SpecError, match=r"nearest names are model\.layers\.0\.self_attn\.q_proj") as caught:
        match("param **.qproj.weight (tp, _)", names)
    assert (caught.value.line, caught.value.column) == (2, 7)
    assert match("param **.qproj.weight (tp, _)", names, required=False) == {}


def test_the_last_statement_wins_and_only_its_length_counts():
    assert match("param ** (tp, _)\nparam b (tp)", {"a": (4, 4), "b": (4,)}) == {"a": ROWS, "b": TP}


def test_a_wrong_length_is_an_error_under_a_wildcard_too():
    with pytest.raises(SpecError, match=r"2-d tensors, but b is 1-d, with shape \(4,\)"):
        match("param ** (tp, _)", {"a": (4, 4), "b": (4,)})


def test_only_wildcards_pass_over_what_has_no_dims():
    values = {"a": (4,), "scale": (), "flag": None}
    assert match("param ** (tp, ...)", values) == {"a": TP}
    with pytest.raises(SpecError, match="scale is 0-d"):
        match("param {a,scale} (tp, ...)", values)
    with pytest.raises(SpecError, match="flag is not a tensor"):
        match("param flag (tp)", values)


@pytest.mark.parametrize(
    "lines",
    [
        "param head.weight (tp, _)",
        "param embed.weight (tp, ...)\nparam head.weight (tp, _)",
        "param *.weight (_, tp)\nparam head.weight (tp, _)",
    ],
)
def test_any_name_of_a_tied_parameter_gives_its_layout(lines):
    assert match(lines, {"embed.weight": (4, 4)}, aliases=TIED) == {"embed.weight": ROWS}


def test_tied_names_cannot_have_different_layouts():
    with pytest.raises(SpecError, match=r"head\.weight is tied to embed\.weight, which line 2"):
        match("param embed.weight (_, tp)\nparam head.weight (tp, _)", {"embed.weight": (4, 4)}, aliases=TIED)
