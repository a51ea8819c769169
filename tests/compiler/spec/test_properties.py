import re

from hypothesis import given, settings
from hypothesis import strategies as st

from shardfx.compiler.errors import SpecError
from shardfx.compiler.spec import parse, parse_pattern

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

segments = st.sampled_from(["a", "b", "0", "*", "**", "a*", "*b*", "{a,b}", "{a,b.{0,*}}", "a{,b}"])
patterns = st.lists(segments, min_size=1, max_size=4).map(".".join)
layouts = st.sampled_from(
    ["()", "(dp)", "(tp,)", "(_, None)", "((dp, tp), ...)", "(tp, ..., dp)", "((dp,),)"]
)
counts = st.integers(1, 9)


def line(template, *parts):
    return st.builds(template.format, *parts)


def one_of(words):
    return st.sampled_from(words.split("|"))


@st.composite
def valid_specs(draw):
    once = [
        line("fsdp {} {}", one_of("dp|(tp, dp)"), one_of("|stage=1|STAGE = 3")),
        line("bucket {}{}", st.integers(1, 1024), one_of("B|kb| MiB|.5KiB|GB")) | st.just("bucket off"),
        line("prefetch backward={} {}", st.integers(0, 3), one_of("|at=post|forward=0")),
        line("microbatches {} {}", counts, one_of("|exact=false|exact=true")),
        line("pipeline pp split={},{} {}", patterns, patterns, one_of("|schedule=zbv|schedule=gpipe")),
        line("precision compute={} {}", one_of("bf16|fp16"), one_of("|reduce=fp32|params=bf16")),
        line("memory {}{}", st.integers(1, 999), one_of("GiB| gb|.5MiB")),
        line("overlap {}", one_of("on|OFF")),
        line("attention method={}", one_of("gather|ring|all_to_all")),
    ]
    repeated = line("{} {} {}", one_of("input|param|output"), patterns, layouts) | line(
        "{} {}", one_of("recompute|offload params|OFFLOAD Activations"), patterns
    )
    repeated |= line(
        "pad {} {} {}", patterns, one_of("0|-100|1e-7|.5|true|-inf"), one_of("|dim=-2|side=left")
    )
    lines = [
        draw(line("mesh pp={} dp={} tp={}", counts, counts | st.just("*"), counts)),
        *(draw(statement | st.just("")) for statement in once),
        *draw(st.lists(repeated, max_size=4)),
    ]
    return "\n".join(draw(st.permutations(lines)))


@st.composite
def damaged_specs(draw):
    text = draw(valid_specs())
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        noise = draw(st.text("(){},=.*#_ \n\t-0a", max_size=2) | st.text(max_size=2))
        text = text[:at] + noise + text[at + draw(st.integers(0, 6)) :]
    return text


@quick
@given(valid_specs())
def test_printing_round_trips(text):
    spec = parse(text)
    assert parse(str(spec)) == spec
    assert str(parse(str(spec))) == str(spec)


@settings(quick, max_examples=300)
@given(st.one_of(damaged_specs(), st.text(), st.binary()))
def test_any_text_gives_a_spec_or_a_spec_error(text):
    try:
        spec = parse(text)
    except SpecError as error:
        assert str(error).startswith(f"<spec>:{error.line}:{error.column}: ")
    else:
        assert parse(str(spec)) == spec


@quick
@given(patterns, st.lists(st.lists(one_of("a|b|0|ab|ba"), min_size=1, max_size=4), min_size=10, max_size=10))
def test_patterns_agree_with_regular_expressions(text, names):
    pieces = {".**": r"(\.[^.]+)*", "*": "[^.]*", ".": r"\.", "{": "(", ",": "|", "}": ")"}
    regex = re.sub(r"\.\*\*|[*.{,}]", lambda found: pieces[found[0]], "." + text)
    pattern = parse_pattern(text)
    for name in map(".".join, names):
        assert pattern.matches(name) == bool(re.fullmatch(regex, "." + name))
