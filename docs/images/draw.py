"""Draws the pictures in this folder: `python docs/images/draw.py`. It needs transformers and Graphviz."""

import itertools
from pathlib import Path

import graphviz
import torch
import transformers

import shardfx
from shardfx.passes.driver import PASSES

FOLDER = Path(__file__).parent
PIPELINE = """
mesh pp=4 dp=16 tp=8
param **.{embed_tokens,lm_head}.weight (tp, _)
fsdp dp
microbatches 8
pipeline pp schedule=1f1b
"""
LAYOUTS = """
input ** (dp, ...)
param **.{q,k,v,gate,up}_proj.weight (tp, _)
param **.{o,down}_proj.weight (_, tp)
"""


def plan_llama_3_8b(spec: str, batch: int) -> shardfx.Plan:
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.zeros(batch, 8192, dtype=torch.long)
    return shardfx.plan(model, spec + LAYOUTS, example={"input_ids": tokens, "labels": tokens.clone()})


def flow() -> str:
    drawing = graphviz.Digraph(
        graph_attr={"rankdir": "LR", "ranksep": "0.3"},
        node_attr={"shape": "box", "style": "rounded", "fontname": "Helvetica", "fontsize": "11"},
    )
    titles = {
        "model": "the model's graph",
        "mesh": "with the spec",
        "stage": "a pipeline rank",
        "rank": "one rank",
    }
    drawing.node("capture", "capture\nmodel and loss")
    for scope, title in titles.items():
        names = "".join(f"{it.name}\\l" for it in PASSES if it.scope == scope)
        drawing.node(scope, f"{title}\\n\\n{names}", style="filled", fillcolor="#e7f5ff")
    drawing.node("link", "link\nblocks and code")
    drawing.edges(itertools.pairwise(["capture", *titles, "link"]))
    drawing.edges(
        ("link", reader) for reader in ("executor", "in-process ranks", "memory walk", "time model")
    )
    return drawing.source


def main() -> None:
    sources = {
        "flow.svg": flow(),
        "graph.svg": plan_llama_3_8b("mesh dp=16 tp=8\nfsdp dp\nbucket 64MiB", batch=16).to_dot(),
        "timeline.svg": plan_llama_3_8b(PIPELINE, batch=128).timeline(),
    }
    for name, source in sources.items():
        (FOLDER / name).write_bytes(graphviz.Source(source).pipe(format="svg"))
        print(f"Wrote {FOLDER / name}")


if __name__ == "__main__":
    main()
