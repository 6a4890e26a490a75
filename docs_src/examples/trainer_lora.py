"""Fine-tune a pretrained DistilGPT-2 with LoRA in the Trainer, and plot its noise scale.

    python trainer_lora.py FOLDER [STEPS]

The text is Python's language reference, from the standard library. Each batch is packed into
one row, and each sentence in it still gets a norm of its own. It downloads the model (350 MB) on
its first run.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from bpext import NoiseScale, plot
from bpext.integrations.transformers import GradientStatistics

NAME, LENGTH = "distilbert/distilgpt2", 12
folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 24

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
text = " ".join(" ".join(topics.values()).split())[:100_000]
sentences = [sentence for sentence in text.split(". ") if sentence.count(" ") > 2]
rows = tokenizer(sentences, max_length=LENGTH, truncation=True)["input_ids"]
adapters = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, fan_in_fan_out=True)
# Without a cache the model masks the sentences from each other, and without dropout it is fused.
base = AutoModelForCausalLM.from_pretrained(NAME, use_cache=False, attn_pdrop=0.0)
model = get_peft_model(base, adapters)

statistics = GradientStatistics(every=1, identify=lambda batch: batch["text"])
with tempfile.TemporaryDirectory() as output:
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to=[],
    )
    data = [{"input_ids": row, "text": sentence} for row, sentence in zip(rows, sentences)]
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), data, callbacks=[statistics])
    trainer.train()

lines = [line for line in trainer.state.log_history if "bpext/noise" in line]
print(f"largest gradient of the last step: {lines[-1]['bpext/largest_1']!r}")
estimates = [NoiseScale(line["bpext/noise"], line["bpext/signal"]) for line in lines]
axes = plot.gradient_noise_scale(estimates, [line["step"] for line in lines], smoothing=0.8)
folder.mkdir(parents=True, exist_ok=True)
axes.figure.savefig(folder / "trainer_lora.png", dpi=200)

assert len(lines) == steps and lines[0]["bpext/samples"] == 32
assert all(estimate.noise > 0 for estimate in estimates)
