"""Teach a chat model to answer briefly, with TRL's GRPOTrainer.

    torchrun --nproc-per-node 2 examples/grpo.py --output brief

Only the import of GRPOTrainer and its `spec` differ from a script for DDP.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from reference_text import questions
from trl import GRPOConfig

from shardfx.integrations.trl import GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--spec", type=Path, default=Path(__file__).parent / "strategies/fsdp.shard")
parser.add_argument("--output", default="brief", help="a folder for the result, which from_pretrained loads")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--batch", type=int, default=4, help="completions of a data shard, in a step")
parser.add_argument("--tokens", type=int, default=32, help="the most in a completion")
args = parser.parse_args()


def brevity(completions, **_):
    return [-len(completion[0]["content"]) / 100 for completion in completions]


on_gpus = torch.cuda.is_available()
trainer = GRPOTrainer(
    args.model,
    brevity,
    GRPOConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        num_generations=4,
        max_completion_length=args.tokens,
        beta=0.01,
        learning_rate=1e-5,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpus,
        use_cpu=not on_gpus,
        disable_tqdm=True,
    ),
    train_dataset=Dataset.from_list(
        [{"prompt": [{"role": "user", "content": ask}]} for ask, _ in questions()]
    ),
    spec=args.spec,
)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    print(f"Mean reward: {rewards[0]:.3f} in the first step, {rewards[-1]:.3f} in the last.")
