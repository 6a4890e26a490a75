"""Fine-tune distilgpt2 with LoRA in TRL's SFTTrainer, to a stated epsilon.

The texts are made-up notes in one style, which the model learns while each note stays private. It
needs `trl` and `peft`, and downloads the model (350 MB) on its first run.

    python private_sft.py [STEPS]
"""

import random
import sys
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from bpext.integrations.transformers import make_private

EPSILON, DELTA = 8.0, 1e-4
STEPS = int(sys.argv[1]) if sys.argv[1:] else 20
COMPLAINTS = ["a cough", "a fever", "back pain", "a rash", "a sore throat", "headaches"]
ADVICE = ["rest", "more water", "a blood test", "a second visit"]


def notes(count, seed):
    r = random.Random(seed)
    form = "Visit: age {}, reports {} for {} days. Advice: {}."
    facts = [(r.randint(18, 90), r.choice(COMPLAINTS), r.randint(2, 9)) for _ in range(count)]
    return Dataset.from_list([{"text": form.format(*one, r.choice(ADVICE))} for one in facts])


with tempfile.TemporaryDirectory() as folder:
    settings = SFTConfig(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        learning_rate=5e-3,
        logging_steps=5,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        "distilbert/distilgpt2",
        settings,
        train_dataset=notes(2000, seed=0),
        eval_dataset=notes(32, seed=1),
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True),
    )
    engine = make_private(trainer, max_grad_norm=0.1, target_epsilon=EPSILON, target_delta=DELTA)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after, spent = trainer.evaluate()["eval_loss"], engine.get_epsilon(DELTA)

print(f"loss on other notes {before:.2f} -> {after:.2f}, at epsilon {spent:.2f} and delta {DELTA}")
assert after < before and spent <= EPSILON
