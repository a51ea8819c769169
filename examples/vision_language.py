"""Teach SmolVLM to name colours, with transformers' Trainer, while one rank's batches have no images.

    torchrun --nproc-per-node 2 examples/vision_language.py --output colours

The model counts its image tokens and drops padding images, so it cannot be traced in one piece. Those lines
run eagerly, and its layers are compiled. Only the import of Trainer and its `spec` differ from a DDP script.
"""

import argparse
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, TrainingArguments

from shardfx.integrations.transformers import Trainer

COLOURS = {"red": (1, -1, -1), "green": (-1, 1, -1), "blue": (-1, -1, 1), "yellow": (1, 1, -1)}
THINGS = {"a tomato": "red", "grass": "green", "the sky": "blue", "a lemon": "yellow"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--spec", type=Path, default=Path(__file__).parent / "strategies/fsdp.shard")
parser.add_argument("--output", default="colours", help="a folder for the tuned model")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--lr", type=float, default=2e-5)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
vision = model.config.vision_config
image_tokens = [model.config.image_token_id] * (
    vision.image_size // vision.patch_size // model.config.scale_factor
) ** 2


def sample(subject: str, colour: str, has_image: bool) -> dict[str, torch.Tensor]:
    question = image_tokens * has_image + tokenizer.encode(f"User: What colour is {subject} ? Assistant:")
    answer = tokenizer.encode(f" {colour}", add_special_tokens=False)
    batch = {
        "input_ids": torch.tensor([question + answer]),
        "labels": torch.tensor([[-100] * len(question) + answer]),
    }
    if has_image:
        pixels = torch.tensor(COLOURS[colour], dtype=torch.float32)
        batch["pixel_values"] = pixels.view(1, 1, 3, 1, 1).repeat(
            1, 1, 1, vision.image_size, vision.image_size
        )
    return batch


# The ranks take these in turn, so on two ranks the second never sees an image.
pairs = ((sample("this", colour, True), sample(thing, colour, False)) for thing, colour in THINGS.items())
trainer = Trainer(
    model,
    TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        learning_rate=args.lr,
        logging_steps=4,
        save_strategy="no",
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    ),
    train_dataset=list(itertools.chain.from_iterable(pairs)),
    data_collator=lambda samples: samples[0] | {"use_cache": False},
    spec=args.spec,
)
trainer.train()
trainer.save_model()
