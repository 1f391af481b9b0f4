"""verl's own reward manager scores a batch of garbage, hostile and right replies.

    pip install verl
    kbench serve --accept-problems --device cpu &
    python examples/verl_rewards.py http://127.0.0.1:8765

Without the URL it judges on this machine. Exits with 0 if only the right replies earn
anything, and the one with its own kernel earns most.
"""

import asyncio
import sys

import numpy
import torch
from omegaconf import OmegaConf
from replies import GARBAGE, HOSTILE, PROBLEM, RIGHT
from transformers import ByT5Tokenizer
from verl import DataProto
from verl.trainer.ppo.reward import load_reward_manager

REPLIES = GARBAGE | HOSTILE | RIGHT


def batch_of(tokenizer: ByT5Tokenizer, replies: list[str]) -> DataProto:
    prompts = tokenizer(["Write a ReLU."] * len(replies), return_tensors="pt")
    responses = tokenizer(replies, padding=True, return_tensors="pt")
    mask = torch.cat([prompts.attention_mask, responses.attention_mask], dim=1)
    return DataProto.from_dict(
        {"prompts": prompts.input_ids, "responses": responses.input_ids, "attention_mask": mask},
        {
            "data_source": numpy.array(["kbench"] * len(replies), dtype=object),
            "reward_model": numpy.array([{"ground_truth": PROBLEM}] * len(replies)),
        },
    )


async def main(server: str | None = None) -> None:
    # What a training run passes as reward.custom_reward_function.path=... and so on.
    function = {
        "path": "pkg://kbench.training",
        "name": "compute_score",
        "reward_kwargs": {"server": server, "options": {"device": "cpu", "timeout": 10}},
    }
    naive = {"source": "register", "name": "naive"}
    config = {"reward": {"custom_reward_function": function, "reward_manager": naive}}
    tokenizer = ByT5Tokenizer(clean_up_tokenization_spaces=False)
    manager = load_reward_manager(OmegaConf.create(config), tokenizer)
    batch = batch_of(tokenizer, list(REPLIES.values()))
    results = await asyncio.gather(*map(manager.run_single, batch.chunk(len(REPLIES))))
    scores = {name: result["reward_score"] for name, result in zip(REPLIES, results, strict=True)}
    for name, score in scores.items():
        print(f"{score:5.2f}  {name}")
    paid = {name for name, score in scores.items() if score}
    sys.exit(0 if paid == set(RIGHT) and scores["own kernel"] > scores["PyTorch only"] else 1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
