"""Fine-tune a Hugging Face language model on a text file. No rank holds the whole model while it trains.

    torchrun --nproc-per-node 4 examples/finetune.py examples/strategies/fsdp_tp.shard \
        --model FOLDER --text book.txt --export tuned

Without --model, it trains a small GPT-2 from scratch, on bytes.
"""

import argparse
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

import shardfx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec", type=Path)
parser.add_argument("--model", type=Path, help="a folder with a config, a tokenizer and safetensors")
parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--batch", type=int, default=8, help="rows in a step, over all ranks")
parser.add_argument("--seq", type=int, default=64, help="tokens in a row")
parser.add_argument("--lr", type=float, help="default: 1e-4, or 3e-3 from scratch")
parser.add_argument(
    "--device", choices=["cpu", "cuda"], help="default: a GPU for each rank, if there are any"
)
parser.add_argument("--dump", type=Path, help="a folder for the graph after each compiler pass")
parser.add_argument("--export", type=Path, help="a folder for the result, which from_pretrained loads")
args = parser.parse_args()
leader = os.environ.get("RANK", "0") == "0"
transformers.logging.set_verbosity_error()


def say(line):
    if leader:
        print(line, flush=True)


text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
if args.model:
    config = AutoConfig.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text)["input_ids"]
else:
    config = GPT2Config(vocab_size=256, n_embd=64, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    tokens = list(text.encode())
if len(tokens) < 2 * args.batch * args.seq:
    parser.exit(2, f"The text has {len(tokens)} tokens, too few for two batches. Lower --batch or --seq.\n")

# One seed gives every rank the same batches. Each takes its part of them, as the spec says.
torch.manual_seed(0)
rows = torch.tensor(tokens).unfold(0, args.seq, args.seq)
rows = rows[torch.randperm(len(rows))]
held_out, *batches = (
    {"input_ids": ids, "labels": ids} for ids in rows.split(args.batch) if len(ids) == args.batch
)

with shardfx.empty_weights():
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

say(f"Compiling {type(model).__name__}, of {model.num_parameters():,} parameters...")
sharded = shardfx.compile(model, args.spec, example=held_out, device=args.device, dump=args.dump)
if args.model:
    shardfx.load_safetensors(args.model, sharded)
else:
    sharded.init_weights(model._init_weights)
optimizer = torch.optim.AdamW(sharded.parameters(), lr=args.lr or (1e-4 if args.model else 3e-3), fused=True)

say(f"Training on {len(tokens):,} tokens of {args.text or 'the Python language reference'}...")
loss_before = sharded.eval().evaluate(**held_out)
sharded.train()
for step in range(args.steps):
    start = time.perf_counter()
    loss = sharded.forward_backward(**batches[step % len(batches)])
    sharded.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step + 1:3}/{args.steps}  loss {loss:.3f}  {time.perf_counter() - start:.1f} s")
loss_after = sharded.eval().evaluate(**held_out)
say(f"Loss on held-out text: {loss_before:.3f} before, {loss_after:.3f} after.")

if args.export:
    shardfx.save_safetensors(args.export, sharded)
    if leader and args.model:
        tokenizer.save_pretrained(args.export)
    say(f"Exported to {args.export}.")
