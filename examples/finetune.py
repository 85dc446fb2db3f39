"""Fine-tunes distilgpt2 on a short text, in eager and then with flyback, and compares the losses.

python examples/finetune.py
torchrun --standalone --nproc-per-node 2 examples/finetune.py
python examples/finetune.py --trainer
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import flyback

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, RATE = 2, 48, 5e-5
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu"
# In float32, rounding alone parts the two runs by far less. Another dropout mask would part them by far more.
MOST_DIFFERENCE = 2e-3


def passages() -> torch.Tensor:
    text = " ".join(Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split())
    return torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]).unfold(0, LENGTH, 4)


def pretrained() -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    return model.to(DEVICE).train()  # so dropout is on


def train(samples: torch.Tensor, steps: int, compiled: bool) -> tuple[list[float], float]:
    """This rank's losses, and the median seconds of a step."""
    model = pretrained()
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(RATE, device=DEVICE), foreach=False)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    forward = torch.compile(model, backend="flyback") if compiled else model
    step = torch.compile(optimizer.step, backend="flyback") if compiled else optimizer.step
    torch.manual_seed(RANK)
    losses, seconds = [], []
    for picks in torch.randint(len(samples), (steps, BATCH)):
        start = time.perf_counter()
        tokens = samples[picks].to(DEVICE)
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def train_with_trainer(samples: torch.Tensor, steps: int, compiled: bool) -> tuple[list[float], float]:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            torch_compile_backend="flyback" if compiled else None,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=RATE,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            tf32=None if DEVICE == "cpu" else False,  # or the Trainer would turn it on when it compiles
        )
        data: Any = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
        trainer = Trainer(pretrained(), arguments, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--trainer", action="store_true", help="train with Hugging Face's Trainer")
    given = parser.parse_args()
    if given.steps < 1:
        parser.error("--steps must be at least 1")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if DEVICE != "cpu":
        torch.cuda.set_device(DEVICE)
    if "RANK" in os.environ and not given.trainer:
        dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    try:
        samples = passages()
    except OSError as error:
        raise SystemExit(f"Could not get {MODEL}: {str(error).splitlines()[0]}") from None

    run = train_with_trainer if given.trainer else train
    (expected, eager_seconds), (losses, seconds) = (run(samples, given.steps, compiled) for compiled in (False, True))
    if dist.is_initialized():
        dist.destroy_process_group()
    difference = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    if RANK == 0:
        print("step    eager  flyback")
        for step in sorted({*range(0, given.steps, 10), given.steps - 1}):
            print(f"{step + 1:4} {expected[step]:8.4f} {losses[step]:8.4f}")
        note = ", with the compile" if given.trainer else ""
        print(f"ms   {eager_seconds * 1e3:8.1f} {seconds * 1e3:8.1f}  a step{note}")
        print(
            f"{RANKS} rank(s), {flyback.stats()['kernel_launches']} launches; losses differ by at most {difference:.1e}"
        )
    if not difference <= MOST_DIFFERENCE:
        raise SystemExit("The losses differ by more than rounding explains.")


if __name__ == "__main__":
    main()
