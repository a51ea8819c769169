"""Train LoRA adapters on a 4-bit SmolLM2, of which each rank stores only its share.

    torchrun --nproc-per-node 2 examples/qlora.py
    torchrun --nproc-per-node 2 examples/qlora.py --stock    # TRL's own trainer under DDP, for its losses

It needs bitsandbytes. Only the import of SFTTrainer and its `spec` differ from a script for DDP.
"""

import argparse
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from reference_text import questions
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, set_seed

from shardfx.integrations.trl import SFTTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--spec", type=Path, default=Path(__file__).parent / "strategies/fsdp.shard")
parser.add_argument("--output", default="adapter", help="a folder for the adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
parser.add_argument("--stock", action="store_true", help="train without shardfx")
args = parser.parse_args()

on_gpus = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpus else torch.float32
config = trl.SFTConfig(
    args.output,
    max_steps=args.steps,
    max_length=args.length,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    bf16=on_gpus,
    use_cpu=not on_gpus,
    disable_tqdm=True,
)
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
model = AutoModelForCausalLM.from_pretrained(
    args.model, dtype=dtype, quantization_config=quantization, device_map={"": config.device}
)
set_seed(0)  # for the adapters' first values
options = {
    "train_dataset": Dataset.from_list([{"text": f"{ask}\n{answer}"} for ask, answer in questions()]),
    "processing_class": AutoTokenizer.from_pretrained(args.model),
    "peft_config": LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
}
trainer = (
    trl.SFTTrainer(model, config, **options)
    if args.stock
    else SFTTrainer(model, config, **options, spec=args.spec)
)
trainer.train()
trainer.save_model()

packed = [parameter for parameter in model.parameters() if parameter.dtype == torch.uint8]
stored = sum((parameter if args.stock else parameter.to_local()).nbytes for parameter in packed)
if trainer.is_world_process_zero():
    print(f"Rank 0 stores {stored} of {sum(parameter.nbytes for parameter in packed)} packed bytes.")
