"""Download distilgpt2, and run finetune.py on as many ranks as the spec's mesh has.

Options that are not listed here go to finetune.py.
"""

import argparse
import math
import os
import sys
from pathlib import Path

import shardfx

HERE = Path(__file__).parent
DEFAULT_RANKS = 4
FILES = ["config.json", "model*.safetensors*", "tokenizer*.json", "vocab.json", "merges.txt"]


def count_ranks(spec):
    """The mesh's size. A `*` in it makes up about four."""
    fixed = math.prod(size or 1 for size in spec.mesh.sizes)
    return fixed * max(1, DEFAULT_RANKS // fixed) if None in spec.mesh.sizes else fixed


def count_gpus():
    import torch  # slow, so only once the arguments have been checked

    return torch.cuda.device_count()


def fetch(model):
    """The model's folder, or None if the user would rather start from scratch."""
    print(f"Fetching {model}...", flush=True)
    try:
        from huggingface_hub import snapshot_download

        folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES)
        if not any(Path(folder).glob("*.safetensors")):
            raise FileNotFoundError(f"{folder} has no safetensors file")
        return folder
    except Exception as error:
        print(f"Cannot get {model}: {error}\n", file=sys.stderr)
    if sys.stdin.isatty() and input("Train a small model from scratch instead? [Y/n] ").lower() in ("", "y"):
        return None
    sys.exit("A small model from scratch needs no download: run `make demo SCRATCH=1`, or pass --scratch.")


def torchrun(ranks, *script):
    """Like the command, without the launcher's own traceback under a rank's error."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // ranks)))
    try:
        run.main(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *map(str, script)])
    except (ChildFailedError, SignalException):
        sys.exit("The demo stopped early.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--spec", type=Path, default=HERE / "strategies" / "fsdp_tp.shard")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's language reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--scratch", action="store_true", help="train a small model, and download nothing")
    parser.add_argument("--dump", default="dumps", help="a folder for the graph after each compiler pass")
    args, options = parser.parse_known_args()

    # A mistake that is found here is reported once, and not by every rank.
    try:
        spec = shardfx.parse(args.spec.read_bytes(), str(args.spec))
        if args.text:
            args.text.read_text(encoding="utf-8")
            options += ["--text", args.text]
    except (shardfx.SpecError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except UnicodeError:
        parser.exit(2, f"{args.text} is not UTF-8 text.\n")
    if folder := None if args.scratch else fetch(args.model):
        options += ["--model", folder]

    ranks = count_ranks(spec)
    if 0 < (gpus := count_gpus()) < ranks:
        print(f"This host has {gpus} GPUs for {ranks} ranks, so the demo's default is --device cpu.")
        options = ["--device", "cpu", *options]
    print(f"\n{spec}\nStarting {ranks} ranks. The compiler's graphs go to {args.dump}/.", flush=True)
    torchrun(ranks, HERE / "finetune.py", args.spec, "--dump", args.dump, *options)


if __name__ == "__main__":
    main()
