"""Find the training sentences behind a wrong prediction, and a wrong label without any query.

It needs `transformers`, and downloads the model (90 MB) on its first run.
"""

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from bpext import curvature_operator, influence, self_influence

NAME, TOPICS = "sentence-transformers/all-MiniLM-L6-v2", ["food", "sport"]
TRAIN = {
    "Simmer the soup for twenty minutes.": 0,
    "This bakery sells fresh bread every morning.": 0,
    "Add garlic and a pinch of salt.": 0,
    "We had pasta with mushrooms for dinner.": 0,
    "The cake needs three eggs.": 0,
    "She won the tennis final in straight sets.": 0,  # A wrong label.
    "The striker scored in the last minute.": 1,
    "He ran the marathon in under three hours.": 1,
    "Our team lost the football match.": 1,
    "The cyclists climbed the last hill together.": 1,
    "A swimmer broke the world record.": 1,
    "The referee showed a red card.": 1,
}
QUERY = "She served an ace to win the tennis tournament."

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).eval()
model.bert.requires_grad_(False).encoder.layer[-1].requires_grad_(True)
loss = nn.CrossEntropyLoss()


def batch(sentences, labels):
    return tokenizer(sentences, padding=True, return_tensors="pt"), torch.tensor(labels)


sentences, labels = list(TRAIN), list(TRAIN.values())
train = [batch(sentences[:6], labels[:6]), batch(sentences[6:], labels[6:])]
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for _ in range(12):
    optimizer.zero_grad()
    sum(loss(model(**x).logits, y) for x, y in train).backward()
    optimizer.step()

# Labels that are drawn for twelve sentences would be mostly noise, and two classes are cheap.
curvature = curvature_operator(model, loss, train, "ekfac", columns="exact")

# With the prediction as the query's label, a positive score marks a sentence that supports it.
predicted = int(model(**batch([QUERY], [0])[0]).logits.argmax())
query = [batch([QUERY], [predicted])]
(scores,), (found,) = influence(model, loss, train, query, curvature=curvature, top_k=3)
print(f"{QUERY!r} is predicted to be about {TOPICS[predicted]}, because of")
for score, n in zip(scores, found):
    print(f"  {score:8.0f}  {TOPICS[labels[n]]:6} {sentences[n]}")

suspect = sentences[self_influence(model, loss, train, curvature=curvature).argmax()]
print(f"The label that the others explain least is that of {suspect!r}")

assert TOPICS[predicted] == "food" and "tennis" in sentences[found[0]] and "tennis" in suspect
