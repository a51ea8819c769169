"""Fine-tune a Hugging Face language model on a text file. No rank holds the whole model while it trains.

    torchrun --nproc-per-node 4 examples/finetune.py examples/strategies/fsdp_tp.shard \
        --model FOLDER --text book.txt --export tuned

Without --model, it trains a small GPT-2 from scratch, on bytes.
"""

import argparse
import itertools
import os
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

import shardfx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec", type=Path)
parser.add_argument("--model", type=Path, help="a folder with a config, a tokenizer and safetensors")
parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--batch", type=int, default=8, help="rows in a step, over all ranks")
parser.add_argument("--seq", type=int, default=64, help="the most tokens in a row")
parser.add_argument("--lr", type=float, help="default: 1e-4, or 3e-3 from scratch")
parser.add_argument(
    "--device", choices=["cpu", "cuda"], help="default: a GPU for each rank, if there are any"
)
parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to at the end")
parser.add_argument("--dump", type=Path, help="a folder for the graph after each compiler pass")
parser.add_argument("--export", type=Path, help="a folder for the result, which from_pretrained loads")
args = parser.parse_args()
is_main = os.environ.get("RANK", "0") == "0"
transformers.logging.set_verbosity_error()


def say(line):
    if is_main:
        print(line, flush=True)


text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
sentences = re.split(r"(?<=[.!?])\s+|\n\s*\n", text)
if args.model:
    config = AutoConfig.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    encoded = tokenizer(sentences)["input_ids"]
else:
    config = GPT2Config(vocab_size=256, n_embd=64, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    encoded = [list(sentence.encode()) for sentence in sentences]
# A row is a sentence, or a piece of a long one. One token alone has nothing to predict.
rows = [ids[at : at + args.seq] for ids in encoded for at in range(0, len(ids) - 1, args.seq)]
if len(rows) < 2 * args.batch:
    parser.exit(2, f"The text makes {len(rows)} rows, too few for two batches. Lower --batch or --seq.\n")


def collate(numbers):
    """Pad the rows to the longest. So each batch has a length of its own."""
    labels = pad_sequence([torch.tensor(rows[at]) for at in numbers], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


# One seed gives every rank the same batches. Each takes its part of them, as the spec says.
torch.manual_seed(0)
order = torch.randperm(len(rows)).split(args.batch)
held_out, batches = collate(order[0]), map(collate, itertools.cycle(order[1:]))

with shardfx.empty_weights():
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

say(f"Compiling {type(model).__name__}, of {model.num_parameters():,} parameters...")
sharded = shardfx.compile(
    model, args.spec, example=held_out, device=args.device, backend=args.backend, seed=0, dump=args.dump
)
if args.model:
    shardfx.load_safetensors(args.model, sharded)
else:
    sharded.init_weights(model._init_weights)
optimizer = torch.optim.AdamW(sharded.parameters(), lr=args.lr or (1e-4 if args.model else 3e-3), fused=True)

say(f"Training on {sum(map(len, rows)):,} tokens of {args.text or 'the Python language reference'}...")
loss_before = sharded.eval().evaluate(**held_out)
sharded.train()
steps_done = 0
if args.checkpoint and shardfx.has_checkpoint(args.checkpoint):
    steps_done = shardfx.load(args.checkpoint, sharded, optimizer)["step"]
    say(f"Resuming from {args.checkpoint} after step {steps_done}.")
for step, batch in enumerate(itertools.islice(batches, steps_done, args.steps), steps_done + 1):
    start = time.perf_counter()
    loss = sharded.forward_backward(**batch)
    sharded.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds, (count, length) = time.perf_counter() - start, batch["input_ids"].shape
    say(f"step {step:3}/{args.steps}  loss {loss:.3f}  {seconds:.1f} s  {count} x {length} tokens")
# Before evaluating, which advances the random state, so that a resumed run draws the same dropout masks.
if args.checkpoint and args.steps > steps_done:
    shardfx.save(args.checkpoint, sharded, optimizer, extra={"step": args.steps})
    say(f"Saved a checkpoint to {args.checkpoint}.")
loss_after = sharded.eval().evaluate(**held_out)
say(f"Loss on held-out text: {loss_before:.3f} before, {loss_after:.3f} after.")

if args.export:
    shardfx.save_safetensors(args.export, sharded)
    if is_main and args.model:
        tokenizer.save_pretrained(args.export)
    say(f"Exported to {args.export}.")
