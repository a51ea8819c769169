"""Train a small model of any family, under any spec, until it knows one batch by heart.

    torchrun --nproc-per-node 4 --max-restarts 3 examples/train.py llama --checkpoint checkpoints/llama

If the checkpoint exists, training goes on from it, whatever spec and number of ranks wrote it.
"""

import argparse
import os
from pathlib import Path

import families
import torch

import shardfx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("family", choices=[family.__name__ for family in families.ALL])
parser.add_argument("--spec", type=Path, help="default: FAMILY.shard, beside this script")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="a folder that all hosts share")
parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
args = parser.parse_args()


def say(line):
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


torch.manual_seed(0)  # the same batch on every rank
model, batch, *own_loss = getattr(families, args.family)()
spec = args.spec or Path(__file__).with_name(f"{args.family}.shard")

sharded = shardfx.compile(model, spec, example=batch, loss=own_loss[0] if own_loss else None)
optimizer = torch.optim.AdamW(sharded.parameters(), lr=1e-3, fused=True)

done = 0
if args.checkpoint and shardfx.has_checkpoint(args.checkpoint):
    done = shardfx.load(args.checkpoint, sharded, optimizer)["step"]
    say(f"Resuming after step {done}.")

for step in range(done + 1, args.steps + 1):
    loss = sharded.forward_backward(**batch)
    sharded.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:3}  loss {loss:.4f}")
    if args.checkpoint and (step % args.save_every == 0 or step == args.steps):
        shardfx.save(args.checkpoint, sharded, optimizer, extra={"step": step})
