"""Teach a chat model Python's language reference with TRL's SFTTrainer and LoRA.

    torchrun --nproc-per-node 2 examples/sft.py --output adapter

Only the import of SFTTrainer, its `spec`, and `unsharded` for generating differ from a script for DDP.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from reference_text import questions
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

from shardfx.integrations.trl import SFTTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--spec", type=Path, default=Path(__file__).parent / "strategies/fsdp.shard")
parser.add_argument("--output", default="adapter", help="a folder for checkpoints and the adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=2, help="rows of a data shard")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
rows = [
    {"prompt": [{"role": "user", "content": ask}], "completion": [{"role": "assistant", "content": answer}]}
    for ask, answer in questions()
]
data = Dataset.from_list(rows).train_test_split(test_size=8, seed=0)
on_gpus = torch.cuda.is_available()

trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    SFTConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=1e-3,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        logging_steps=5,
        save_steps=10,
        bf16=on_gpus,
        use_cpu=not on_gpus,
        disable_tqdm=True,
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    spec=args.spec,
)
before = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=args.resume)
after = trainer.evaluate()["eval_loss"]
trainer.save_model()

with trainer.sharded.unsharded(rank=0) as model:
    if model is not None:
        print(f"Loss on held-out answers: {before:.3f} before, {after:.3f} after.")
        chat = data["test"][0]["prompt"]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.eval().generate(**prompt.to(model.device), max_new_tokens=40, do_sample=False)
        print(f"Question: {chat[0]['content']}")
        print(
            f"Answer: {tokenizer.decode(tokens[0, prompt['input_ids'].shape[1] :], skip_special_tokens=True)}"
        )
        print(f"Load the adapter with peft.PeftModel.from_pretrained(model, {args.output!r}).")
