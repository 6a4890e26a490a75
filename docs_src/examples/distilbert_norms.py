"""Fine-tune a pretrained DistilBERT, unmodified, and watch each sentence's gradient norm.

It needs `transformers`, and downloads the model (270 MB) on its first run.
"""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from bpext import backpack, check, extend
from bpext.extensions import BatchL2Grad

NAME = "distilbert/distilbert-base-uncased"
REVIEWS = {
    "A warm, funny and beautifully acted film.": 1,
    "I loved every minute.": 1,
    "Two hours that I will never get back.": 0,
    "Dull, slow and far too long.": 0,
}

torch.manual_seed(0)
model = extend(AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)).train()
batch = AutoTokenizer.from_pretrained(NAME)(list(REVIEWS), padding=True, return_tensors="pt")
batch["labels"] = torch.tensor(list(REVIEWS.values()))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

for step in range(3):
    optimizer.zero_grad()
    loss = model(**batch).loss
    with backpack(BatchL2Grad()):
        loss.backward()
    optimizer.step()

    # The loss is a mean, so each sentence's gradient carries a factor of 1/N.
    norms = len(REVIEWS) * sum(p.batch_l2 for p in model.parameters()).sqrt()
    print(f"step {step}, loss {loss.item():.3f}")
    for review, norm in zip(REVIEWS, norms):
        print(f"  {norm:6.2f}  {review}")

report = check(model, lambda output: output.loss, batch, None, BatchL2Grad())
print(report)
assert report.passed
