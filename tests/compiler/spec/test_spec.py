import pickle

import pytest

from shardfx.compiler.errors import SpecError
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.spec import find_errors, load_spec, parse, parse_layout

CANONICAL = """\
mesh pp=2 dp=* tp=2
input ** (dp, ...)
pad labels -100
pad image -inf dim=-1 side=left multiple=8
param **.{q,k}_proj.weight (tp, _)
output layers.* ((dp, tp), _)
fsdp dp stage=2
bucket 25MiB
prefetch forward=2 backward=1 at=post
microbatches 8 exact=false
pipeline pp schedule=interleaved split=layers.{1,2},head chunks=2
recompute layers.*
precision compute=bf16 reduce=fp32
"""
TYPED = """
Precision Reduce = FP32, Compute = BF16   # 混合精度
RECOMPUTE\tlayers.*

\tPipeline pp  Split = layers.{ 1, 2 }, head  SCHEDULE=Interleaved
Microbatches 8 EXACT=False # только среднее
prefetch at=POST forward=2
bucket 25 mib
FSDP(dp,) stage = 2
output\u00a0layers.*\u00a0( ( dp , tp ) , None , )
param **.{q, k}_proj.weight(tp,none)
input ** ((dp), …)
PAD labels \u2212100 dim=1
pad image -Inf Side = LEFT, multiple=08 dim=-1
MESH pp = 2, dp = *, tp = 2"""


def error_of(text):
    with pytest.raises(SpecError) as caught:
        parse(text, "a.shard")
    return caught.value


def test_every_statement_prints_as_it_was_written():
    assert str(parse(CANONICAL)) == CANONICAL


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
def test_a_spec_as_people_type_and_save_it_is_the_same_spec(tmp_path, newline, encoding):
    path = tmp_path / "typed.shard"
    path.write_bytes(TYPED.replace("\n", newline).encode(encoding))
    assert load_spec(path) == load_spec(str(path)) == parse(CANONICAL)


def test_byte_order_marks_and_legacy_comments_do_no_harm():
    plain = parse("mesh dp=2")
    assert parse("\ufeffmesh dp=2") == plain
    assert parse("\ufeffmesh dp=2".encode("utf-16-be")) == plain
    assert parse("mesh dp=2 # größe".encode("cp1252")) == plain


def test_defaults():
    spec = parse("mesh pp=2 dp=2\nfsdp dp")
    assert (spec.fsdp_stage, spec.bucket, spec.microbatches.count) == (3, None, 1)
    assert (spec.prefetch.forward, spec.prefetch.backward, spec.prefetch.at) == (1, 1, "pre")
    piped = parse("mesh pp=2 dp=2\nfsdp dp\npipeline pp")
    assert (piped.fsdp_stage, piped.pipeline.schedule, piped.pipeline.chunks) == (1, "1f1b", 1)
    assert parse("mesh pp=2\npipeline pp schedule=zbv").pipeline.chunks == 2


@pytest.mark.parametrize(
    ("size", "limit_bytes"), [("512KB", 512_000), ("1.5 MiB", 3 << 19), ("7b", 7), ("OFF", None)]
)
def test_bucket_sizes(size, limit_bytes):
    assert parse(f"mesh dp=2\nbucket {size}").bucket.limit_bytes == limit_bytes


def test_keywords_can_name_axes_and_modules():
    spec = parse("mesh mesh=2 stage=2\nparam output.weight (mesh, _)\nfsdp stage stage=1")
    assert spec.fsdp.axes == ("stage",)
    assert spec.params[0].pattern.matches("output.weight")


@pytest.mark.parametrize(
    ("line", "underlined", "says"),
    [
        ("outputs (dp)", "outputs", "Did you mean output?"),
        ("input x (pd, _)", "pd", "Did you mean dp?"),
        ("input x (DP, _)", "DP", "Did you mean dp?"),
        ("input x (tp, (dp, tp))", "tp", "used twice"),
        ("input x (..., dp, ...)", "...", "only one"),
        ("input x (pp, _)", "pp", "pipeline's axis"),
        ("input x (dp", "(", "never closed"),
        ("input x dp", "dp", "input PATTERN LAYOUT"),
        ("param w ((tp, dp), _)", "(tp, dp)", "Write (dp, tp)"),
        ("param a..b (tp)", "a..b", "empty segment"),
        ("param **proj (tp)", "**proj", "segment of its own"),
        ("param {a b} (tp)", "{a b}", "commas"),
        ("fsdp pp", "pp", "pipeline's axis"),
        ("fsdp dp stage=4", "4", "from 1 to 3"),
        ("fsdp dp stag=1", "stag", "Did you mean stage?"),
        ("bucket 25", "25", "unit"),
        ("bucket 0MB", "0", "or off"),
        ("bucket 25 MiBs", "MiBs", "Did you mean MiB?"),
        ("prefetch at=pots", "pots", "Did you mean post?"),
        ("prefetch forward=1 forward=2", "forward", "twice"),
        ("microbatches 0", "0", "from 1 to"),
        ("microbatches ２", "２", "whole number"),  # noqa: RUF001
        ("precision params=bf16", "precision params=bf16", "compute=bf16"),
        ("precision compute=bfloat16", "bfloat16", "Did you mean bf16?"),
        ("mesh dp=2", "mesh dp=2", "already given on line 1"),
    ],
)
def test_a_faulty_statement_is_underlined_with_a_fix(line, underlined, says):
    error = error_of(f"mesh pp=2 dp=2 tp=2\npipeline pp\n{line}")
    assert (error.file, error.line, error.column) == ("a.shard", 3, line.rindex(underlined) + 1)
    assert says in str(error)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "no mesh"),
        ("mesh dp=0", "from 1 to"),
        ("mesh dp=-1", "Write *"),
        ("mesh dp=* tp=*", "only one size"),
        ("mesh dp=2 dp=2", "declared twice"),
        ("mesh None=2", "cannot name an axis"),
        ("mesh pp=2\npipeline pp schedule=1b1f", "gpipe, 1f1b"),
        ("mesh pp=2\npipeline pp chunks=2", "schedule=interleaved"),
        ("specs/llama.txt", "ends in .shard"),
        ("mesh größe=2".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_faulty_spec_says_why(text, says):
    assert says in str(error_of(text))


def test_the_underline_stands_under_tabs_and_wide_characters():
    assert str(error_of("mesh dp=2\nparam\t重み (tq)")).splitlines() == [
        "a.shard:2:11: unknown axis tq",
        "    param 重み (tq)",
        "                ^^",
        "The mesh's axes are: dp.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "mesh dp=2\n#" + "x" * 1_000_000,
        "mesh dp=2\ninput x " + "(" * 100_000,
        "mesh dp=2\nrecompute " + "{" * 5 + "a" + "}" * 5,
        "mesh dp=2\nrecompute " + "{a,b}" * 100,
        "mesh dp=2\nrecompute " + "a" * 100_000,
        "mesh dp=2\n" + ("recompute " + "{a,b}" * 10 + "x" * 500 + "\n") * 100,
        "mesh dp=1024 tp=1025",
        "mesh " + " ".join(f"a{index}=1" for index in range(17)),
    ],
    ids=["text", "parentheses", "braces", "expansion", "pattern", "all expansions", "ranks", "axes"],
)
def test_limits_are_refused_in_a_short_message(text):
    message = str(error_of(text))
    assert "limit" in message
    assert len(message) < 1000


def test_a_number_too_long_for_int_is_a_spec_error():
    for text in ("mesh dp=", "mesh dp=2\nmicrobatches "):
        error_of(text + "9" * 5000)
    error_of(f"mesh dp=2\nbucket {'9' * 5000}MB")


def test_every_faulty_line_is_found_without_echoes():
    assert [error.line for error in find_errors("mesh dp=2\nfsdp x\nfoo\ninput a (dp", "a")] == [2, 3, 4]
    assert [error.line for error in find_errors("fsdp dp\nmesh dp=0", "a")] == [2]


def test_an_error_crosses_processes():
    error = error_of("mesh dp=2\nfsdp x")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.file, copy.line, copy.column) == (str(error), "a.shard", 2, 6)


def test_a_star_fills_the_world():
    assert parse("mesh dp=* tp=2").build_mesh(6) == Mesh(("dp", "tp"), (3, 2))
    assert parse("mesh dp=3").build_mesh(None) == Mesh(("dp",), (3,))


@pytest.mark.parametrize(
    ("mesh", "world_size", "says"),
    [
        ("dp=2 tp=2", 2, "has 4 ranks, but the world size is 2"),
        ("dp=* tp=2", 3, "multiple of 2"),
        ("dp=*", None, "needs a world size"),
        ("dp=*", 0, "must be from 1"),
    ],
)
def test_a_mesh_must_match_the_world(mesh, world_size, says):
    with pytest.raises(SpecError, match=says):
        parse(f"mesh {mesh}").build_mesh(world_size)


def test_a_missing_file_is_a_spec_error(tmp_path):
    with pytest.raises(SpecError, match="cannot read this spec"):
        load_spec(str(tmp_path / "missing.shard"))


def test_a_layout_parses_alone():
    mesh = Mesh(("dp", "tp"), (2, 2))
    assert parse_layout("(dp, ..., tp)", mesh).dims("x", (1, 2, 3, 4)) == (("dp",), (), (), ("tp",))
    for text in ("", "dp", "(dp) x", "(cp)", "(dp,\n_)"):
        with pytest.raises(SpecError):
            parse_layout(text, mesh)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("{0..2}", "0 1 2"),
        ("{9 .. 11, 3}", "9 10 11 3"),
        ("{08..10}", "08 09 10"),
        ("{1...2}", "1 2"),
        ("{4..4}", "4"),
    ],
)
def test_a_range_has_both_of_its_ends(text, numbers):
    (statement,) = parse(f"mesh dp=1\nrecompute layers.{text}").recompute
    assert statement.pattern.alternatives == tuple(f"layers.{number}" for number in numbers.split())


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("recompute layers.{7..3}", "the range 7..3 is empty(.|\n)*Write 3..7"),
        ("recompute layers.{0..99999999999}", "more than the limit of 1024 patterns"),
        ("offload parms **", "Did you mean params"),
        ("offload **", "offload params.activations PATTERN"),
        ("memory 22", "needs a number and a unit"),
        ("memory 1GiB\nmemory 2GiB", "already given"),
    ],
)
def test_mistakes_in_statements_about_memory_are_named(statement, message):
    with pytest.raises(SpecError, match=message):
        parse(f"mesh dp=1\n{statement}")
