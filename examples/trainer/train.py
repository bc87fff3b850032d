"""Teaches a tiny GPT-2 to count with Hugging Face's Trainer. A second run continues from its last checkpoint.

python examples/trainer/train.py
"""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import optstate.torch


def main() -> None:
    set_seed(0)
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [torch.arange(start, start + 8) % 32 for start in range(32)]
    arguments = TrainingArguments("checkpoints", max_steps=60, save_steps=20, logging_steps=20, report_to=[])

    client = optstate.local("optstate-data") if arguments.process_index == 0 else None
    options = {"lr": 0.01, "client": client, "session": "trainer", "resume": "harness"}
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(optstate.torch.AdamW, options),
    )
    trainer.train(resume_from_checkpoint=any(Path("checkpoints").glob("checkpoint-*")))


if __name__ == "__main__":
    main()
