"""Fine-tunes a Hugging Face model: a small one that it has saved itself, or distilgpt2."""

import torch
from common import case, folder, main, note_shares
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel


def fine_tune(name):
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0)
    note_shares(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    model.train()
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), []
    for _ in range(2):
        tokens = torch.randint(200, (4, 8))
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach().float())
    note_shares(model, optimizer)
    model.save_pretrained(folder / "tuned")
    model = AutoModelForCausalLM.from_pretrained(folder / "tuned")
    words = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=2, pad_token_id=0)
    return losses, words, {name: weight.float() for name, weight in model.state_dict().items()}


@case
def small_gpt2():
    config = GPT2Config(vocab_size=200, n_embd=128, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "small")
    return fine_tune(folder / "small")


@case
def distilgpt2():
    torch.set_default_dtype(torch.float32)
    return fine_tune("distilbert/distilgpt2")


if __name__ == "__main__":
    main()
