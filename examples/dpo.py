"""Direct preference optimization, in a loop that was written for DDP.

    torchrun --nproc-per-node 2 examples/dpo.py

The model learns to prefer the answer to a question over the answer to another. The loss is plain Python: it
pairs each rank's own rows, and calls a frozen reference model that is sharded too.
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.distributed as dist
from reference_text import questions
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardfx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--spec", type=Path, default=Path(__file__).parent / "strategies/fsdp.shard")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--pairs", type=int, default=2, help="of a data shard, in a step")
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--lr", type=float, default=5e-6)
parser.add_argument("--export", type=Path, help="a folder for the result, which from_pretrained loads")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
asks, answers = zip(*questions(), strict=True)
triples = list(zip(asks, answers, answers[1:] + answers[:1], strict=True))


def collate(triples):
    """The chosen answers and then the rejected ones, with a mask of the answers' tokens."""
    chats = [[{"role": "user", "content": ask}] for ask, _, _ in triples] * 2
    replies = [[{"role": "assistant", "content": it[side]}] for side in (1, 2) for it in triples]
    whole = [chat + reply for chat, reply in zip(chats, replies, strict=True)]
    batch = dict(tokenizer.apply_chat_template(whole, padding=True, return_tensors="pt"))
    starts = [len(it) for it in tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]]
    is_answer = torch.arange(batch["input_ids"].shape[1]) >= torch.tensor(starts)[:, None]
    return batch, is_answer & batch["attention_mask"].bool()


def margins(model, batch, is_answer):
    """By how much `model` finds each chosen answer likelier than the rejected one, in nats."""
    logits = model(**batch).logits[:, :-1]
    targets, scored = (it[:, 1:].to(logits.device) for it in (batch["input_ids"], is_answer))
    chosen, rejected = (
        (-functional.cross_entropy(logits.mT, targets, reduction="none") * scored).sum(1).chunk(2)
    )
    return chosen - rejected


model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
frozen = copy.deepcopy(model).requires_grad_(False)
# Each rank pads to its own longest row, and shardfx to the longest of all.
spec = args.spec.read_text() + "\npad {input_ids,attention_mask} 0"
options = {"example": collate(triples[: args.pairs])[0], "local_inputs": True, "autograd": True}
policy, reference = shardfx.compile(model, spec, **options), shardfx.compile(frozen, spec, **options)

optimizer = torch.optim.AdamW(policy.parameters(), lr=args.lr, fused=True)
index, count = policy.data_shard
loader = DataLoader(
    triples, args.pairs, sampler=DistributedSampler(triples, count, index), collate_fn=collate
)
for step, (batch, is_answer) in zip(range(args.steps), loader, strict=False):
    with torch.no_grad():
        baseline = margins(reference, batch, is_answer)
    loss = -functional.logsigmoid(args.beta * (margins(policy, batch, is_answer) - baseline)).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach() / dist.get_world_size())
    if dist.get_rank() == 0:
        print(f"step {step + 1:3}/{args.steps}  loss {mean:.4f}", flush=True)

if args.export:
    shardfx.save_safetensors(args.export, policy)
