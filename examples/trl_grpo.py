"""Two steps of TRL's GRPOTrainer on the CPU, with rewards from a server.

    pip install trl
    kbench serve --accept-problems --device cpu &
    python examples/trl_grpo.py http://127.0.0.1:8765

The model is tiny and random. Each of its tokens is a whole reply, so that it is right often enough
to learn from. Exits with 0 if the two steps made the best reply more likely.
"""

import sys
import tempfile

import torch
from datasets import Dataset
from kbench.training import TRLReward
from replies import GARBAGE, PROBLEM, RIGHT
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

WORDS = ["<end>", "task", *RIGHT.values(), *GARBAGE.values()]


def chance_of_own_kernel(model: LlamaForCausalLM) -> float:
    with torch.no_grad():
        logits = model(torch.tensor([[WORDS.index("task")]])).logits[0, -1]
    return logits.softmax(-1)[WORDS.index(RIGHT["own kernel"])].item()


def main(server: str) -> None:
    set_seed(0)
    vocabulary = models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="task")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), eos_token="<end>", pad_token="<end>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes))
    before = chance_of_own_kernel(model)
    with tempfile.TemporaryDirectory() as output:
        trainer = GRPOTrainer(
            model=model,
            processing_class=tokenizer,
            reward_funcs=TRLReward(problem_column="reference", server=server),
            train_dataset=Dataset.from_list([{"prompt": "task", "reference": PROBLEM}] * 2),
            args=GRPOConfig(
                output_dir=output,
                max_steps=2,
                num_generations=32,
                per_device_train_batch_size=32,
                max_completion_length=1,
                learning_rate=0.01,
                logging_steps=1,
                use_cpu=True,
                bf16=False,
                save_strategy="no",
                report_to="none",
            ),
        )
        trainer.train()
    rewards = [round(step["reward"], 3) for step in trainer.state.log_history if "reward" in step]
    after = chance_of_own_kernel(model)
    print(f"Steps: {trainer.state.global_step}. Mean rewards: {rewards}.")
    print(f"The chance of the reply with its own kernel went from {before:.1%} to {after:.1%}.")
    sys.exit(0 if len(rewards) == 2 and min(rewards) > 0 and after > before else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
