"""A fine-tune with `labels=`, padding and dropout, and then some generated words."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
animals, losses = ["cat", "big dog", "owl", "very old fox", "bee", "small eel"], []
for verb in ("sleeps", "eats", "runs away", "hides", "waits"):
    batch = tokenizer([f"The {animal} {verb}." for animal in animals], padding=True, return_tensors="pt")
    loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
words = model.eval().generate(**tokenizer("The cat", return_tensors="pt"), max_new_tokens=3, do_sample=False)
result = [losses, words, [each.flatten()[:500].clone() for each in model.parameters()]]
