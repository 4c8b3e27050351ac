"""Ways to build and train a model."""

import copy
import math

import torch
import torch.nn.functional as F
from common import WIDE, batches, case, main, mlp, note_shares, train
from torch import nn
from torch.utils.checkpoint import checkpoint


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(140, 128, padding_idx=3)
        self.places = nn.Parameter(torch.zeros(1, 160, 128))
        self.block = nn.TransformerEncoderLayer(128, 2, 128, dropout=0.0, batch_first=True)
        self.head = nn.Linear(128, 140, bias=False)
        self.head.weight = self.words.weight
        self.apply(self.initialize)
        nn.init.trunc_normal_(self.places, std=0.02)
        self.block.linear2.weight.data *= 1 / math.sqrt(2)

    def initialize(self, module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
        elif isinstance(module, nn.Embedding):
            module.weight.data.normal_(std=0.1)
            module.weight.data[module.padding_idx].zero_()

    def forward(self, tokens):
        return self.head(self.block(self.words(tokens) + self.places[:, : tokens.shape[1]]))


class FilledLate(nn.Module):
    def __init__(self):
        super().__init__()
        values = torch.zeros(WIDE, WIDE)
        self.weight, self.other = nn.Parameter(values), nn.Linear(WIDE, WIDE)
        values.normal_()


@case
def initial_weights():
    model = mlp()
    nn.init.orthogonal_(model[0].weight)
    model[2].weight.data = torch.randn(WIDE, WIDE).t()
    with torch.no_grad():
        model[2].weight[5:9, ::2] = 7
        model[2].weight.fill_diagonal_(1).t()[1].mul_(2)
        nn.init.eye_(model[0].weight.chunk(2)[1])
    shared = nn.Parameter(torch.randn(WIDE, WIDE))
    pair = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE))
    pair[0].weight = pair[1].weight = shared
    assert pair[0].weight is pair[1].weight is shared
    pair.append(FilledLate()).append(nn.Linear(WIDE, WIDE))
    small = nn.Parameter(torch.empty(0))
    note_shares(pair)
    small.data = shared.data
    return model.state_dict(), pair.state_dict(), Language().state_dict(), small


@case
def aliases():
    model, seen = mlp(), []
    first, second = model[0].weight, model[2].weight
    given, kept = torch.randn(WIDE, WIDE).t() / 9, torch.randn(2, WIDE, WIDE) / 9
    first.data = given
    model.insert(1, nn.Linear(WIDE, WIDE))
    model[1].weight = nn.Parameter(kept[1])
    plain = nn.Parameter(torch.empty(0))
    plain.data = second.data[3:]
    pairs, bits = torch.view_as_complex(second.data.view(WIDE, -1, 2)), second.data.view(torch.int16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in batches():
        optimizer.zero_grad()
        turned = torch.view_as_complex(second.view(-1, 2)) * (1 + 2j)
        (F.cross_entropy(model(x), y) + turned.abs().mean()).backward()
        optimizer.step()
        seen += [given.clone(), kept.clone(), plain.data.clone(), torch.view_as_real(pairs).clone()]
        for each in (given, kept, plain.data):
            each.mul_(0.9)
        pairs[1:].mul_(1j)
        bits[:, 3::8].bitwise_and_(0x7FFF)
    del given, kept, plain, each
    train(model, optimizer)
    return seen, model.state_dict(), copy.deepcopy(pairs).abs()


@case
def parameters_cut_from_others():
    model, large = mlp(), nn.Linear(WIDE, 3 * WIDE)
    model[0].weight = nn.Parameter(large.weight.data[WIDE : 2 * WIDE])
    model[2].weight.data = torch.randn(WIDE, 2 * WIDE)[:, ::2]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    note_shares(large)
    return model.state_dict(), large.state_dict()


@case
def tied_transformer():
    model = Language()
    decay = [p for p in model.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if p.dim() < 2]
    optimizer = torch.optim.AdamW([{"params": decay}, {"params": rest, "weight_decay": 0}], lr=1e-2, eps=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=4)
    norms = []
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        for rows in (5, 4):
            tokens = torch.randint(140, (rows, 6))
            F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        schedule.step()
    note_shares(model, optimizer)
    model.eval()
    with torch.no_grad():
        first = model(tokens)
    with torch.inference_mode():
        second = model(tokens)
    return norms, first, second, model.state_dict(), optimizer.state_dict()


@case
def by_hand():
    model, seen = mlp(), []
    model[0].requires_grad_(False)
    for x, y in batches():
        penalty = sum(p.pow(2).sum() + p.norm() + p.abs().mean() for p in model.parameters())
        (F.cross_entropy(model(x), y) + 1e-3 * penalty).backward()
        with torch.no_grad():
            for p in model.parameters():
                if p.grad is not None:
                    seen.append((p.numel(), p.shape, p.grad.norm().item(), p.grad.abs().max().item(), p.std().item()))
                    p -= 0.1 * p.grad
                    p.data = p.data.clamp(-0.08, 0.08) + 1e-3 * torch.randn(p.shape)
        note_shares(model)
        model.zero_grad()
    weight = model[2].weight
    looks = [f"{weight[1, 2]:.4f}", str(weight), repr(weight.data), weight[3].tolist(), len(weight)]
    looks += [float(weight.detach().numpy().sum()), isinstance(weight, nn.Parameter), bool(weight.isnan().any())]
    looks += [torch.equal(weight, weight.clone()), torch.equal(weight, model[0].weight), int((weight > 0).sum())]
    return seen, looks, nn.utils.parameters_to_vector(model.parameters()), torch.distributed.is_initialized()


@case
def copies():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    before, average = copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False)
    swa = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    for batch in batches():
        train(model, optimizer, [batch])
        best = copy.deepcopy(model.state_dict())
        swa.update_parameters(model)
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.mul_(0.9).add_(p.data, alpha=0.1)
    before.load_state_dict(best)
    for each in (before, average, swa):
        note_shares(each)
    x = torch.randn(5, WIDE)
    return before(x), average(x), swa(x), average.state_dict()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.middle = nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE)
        self.start = nn.Parameter(torch.randn(1, WIDE, WIDE))

    def decode(self, code):
        return F.linear(code, self.encoder.weight.t())

    def forward(self, x):
        code = self.middle(self.encoder(x))
        code += x
        code = checkpoint(self.middle, code.tanh(), use_reentrant=False)
        code = code + (self.start.expand(len(x), -1, -1) * 0.01).sum(1)
        return self.decode(code), self.start.exp()


@case
def parts_and_methods():
    model = Autoencoder()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-4)
    for x, _ in batches(4, 3):
        optimizer.zero_grad()
        loss = model.decode(model.encoder(x)).square().mean()
        output, scale = model(x)
        (loss + F.mse_loss(output, x) + scale.mean() + model.middle(model.encoder.weight).mean()).backward()
        optimizer.step()
    note_shares(model, optimizer)
    return model.state_dict()


@case
def gan_with_gradient_penalty():
    maker, critic = mlp(WIDE), mlp(1)
    optimizers = [torch.optim.Adam(model.parameters(), 1e-2, eps=1e-4) for model in (maker, critic)]
    for real, _ in batches(5, 4):
        fake = maker(torch.randn_like(real))
        between = ((real + fake.detach()) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        optimizers[1].zero_grad()
        (critic(fake.detach()).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()
    note_shares(maker, optimizers[0])
    return maker.state_dict(), critic.state_dict()


@case
def gradients_of_gradients():
    model = mlp()
    x, y = next(batches())
    gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()), create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()
    note_shares(model)
    return [gradient.detach() for gradient in gradients], [p.grad for p in model.parameters()]


@case
def optimizers():
    results = []
    for kind, options in [
        ("Adam", {"foreach": True, "amsgrad": True, "eps": 1e-4}),
        ("AdamW", {"fused": True, "eps": 1e-4}),
        ("SGD", {"foreach": True, "momentum": 0.9, "nesterov": True}),
        ("NAdam", {"eps": 1e-4}),
        ("Adagrad", {"eps": 1e-4}),
        ("Adafactor", {}),
    ]:
        model = mlp()
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
        results.append((train(model, optimizer, batches(4, 4)), model.state_dict()))
        results.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True))
    return results


@case
def conversions():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    halves = copy.deepcopy(model).half().to("cpu").state_dict()
    model.bfloat16().to(torch.device("cpu"), torch.float64)
    with torch.device("meta"):
        late = mlp()
    late.to_empty(device="cpu").load_state_dict(model.state_dict())
    note_shares(late)
    return halves, train(model, optimizer), model.state_dict(), late.state_dict()


@case
def convolutions():
    model = nn.Sequential(nn.Conv2d(48, 48, 3, bias=False), nn.BatchNorm2d(48), nn.Dropout(0.2), nn.Flatten())
    model.extend([nn.LazyLinear(WIDE), nn.utils.parametrizations.weight_norm(nn.Linear(WIDE, WIDE))])
    model(torch.randn(2, 48, 4, 4))
    model.to(memory_format=torch.channels_last)
    data = [(torch.randn(rows, 48, 4, 4), torch.randint(3, (rows,))) for rows in (5, 4)]
    return train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), data), model.state_dict()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(WIDE, 80, batch_first=True), nn.GRUCell(80, 80)

    def forward(self, x):
        state = None
        for step in self.lstm(x)[0].unbind(1):
            state = self.cell(step, state)
        return state


@case
def recurrent():
    model = Recurrent()
    data = [(torch.randn(rows, 3, WIDE), torch.randint(3, (rows,))) for rows in (5, 4)]
    return train(model, torch.optim.SGD(model.parameters(), 0.5), data), model.state_dict()


@case
def single_precision():
    torch.set_default_dtype(torch.float32)
    model, scaler = Recurrent(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(5, 3, WIDE)).square().mean()).backward()
        if step == 1:
            model.cell.weight_hh.grad[-1, -1] = math.inf  # In the last rank's piece.
        scaler.step(optimizer)
        scaler.update()
    note_shares(model)
    return scaler.get_scale(), model.state_dict()


@case
def mixed_precision():
    model = mlp().float()
    x, y = next(batches())
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x.float()), y)
    loss.backward()
    note_shares(model)
    return [p.grad.bfloat16() for p in model.parameters()]


@case
def hooks_and_compiling():
    model, norms = mlp(), []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: norms.append(weight.grad.norm()))
    compiled = torch.compile(model, backend="eager")
    return train(compiled, torch.optim.SGD(model.parameters(), 0.1), batches(6, 5)), norms, compiled.state_dict()


@case
def sparse_embedding():
    table, model = nn.Embedding(200, WIDE, sparse=True), mlp()
    optimizer = torch.optim.SparseAdam(table.parameters(), eps=1e-4)
    model(table(torch.randint(200, (6,)))).square().mean().backward()
    optimizer.step()
    note_shares(model)
    return table.state_dict()


class Codebook(nn.Module):
    """It writes to a weight in `forward`, from the whole batch."""

    def __init__(self):
        super().__init__()
        self.inner, self.codes = nn.Linear(WIDE, WIDE), nn.Parameter(torch.randn(WIDE, WIDE), requires_grad=False)

    def forward(self, x):
        hidden = self.inner(x)
        output = hidden @ self.codes.clone()
        self.codes.data.mul_(0.9).add_(hidden.detach().mean(0))
        return output


@case
def weights_that_forward_changes():
    model = nn.Sequential(Codebook(), nn.utils.spectral_norm(nn.Linear(WIDE, WIDE)))
    return train(model, torch.optim.SGD(model.parameters(), 0.01), batches(6, 6, 5)), model.state_dict()


class Centered(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient - gradient.mean(0)


class Centering(nn.Module):
    def forward(self, x):
        return Centered.apply(x)


@case
def backward_that_combines_rows():
    model = mlp().insert(2, Centering())
    return train(model, torch.optim.SGD(model.parameters(), 0.1), batches(7, 7)), model.state_dict()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDE, WIDE) for _ in range(3))

    def forward(self, x):
        output, choices = torch.zeros_like(x), x[:, :3].argmax(1)
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any():
                output[chosen] = expert(x[chosen])
        return output


@case
def rows_that_choose_their_layers():
    model = Experts()
    data = list(batches(6, 6, 6, 6))
    data[0][0][:, 0] = 9  # At first all rows choose alike.
    return train(model, torch.optim.SGD(model.parameters(), 0.1), data), model.state_dict()


if __name__ == "__main__":
    main()
