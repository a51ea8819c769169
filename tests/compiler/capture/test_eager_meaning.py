"""Rare corners of autograd and of dtypes mean on split tensors what they mean in eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardfx

FSDP = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\n"
MICROBATCHES = FSDP + "microbatches 2"


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, x, loss, spec=FSDP):
    report = shardfx.verify(model, spec, example=(x,), loss=loss)
    assert report.ok, report


def penalty(model, x):
    x = x.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        score = model(x)
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


def attending(kv_heads=2, **options):
    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (6, 2)).transpose(1, 2).chunk(3, 1)
        learned = {"attn_mask": self.bias} if options.get("attn_mask") == "learned" else {}
        key, value = key[:, :kv_heads], value[:, :kv_heads]
        return functional.scaled_dot_product_attention(query, key, value, **options | learned).mean((1, 2, 3))

    return Model(forward, qkv=nn.Linear(4, 12), bias=torch.randn(3, 3))


def stack(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(1))


CRITICS = {
    "attention": attending,
    "causal attention": lambda: attending(is_causal=True),
    "grouped attention": lambda: attending(1, enable_gqa=True, scale=0.3),
    "attention with a hidden row": lambda: attending(attn_mask=torch.ones(3, 3).tril(-1).bool()),
    "attention with a learned mask": lambda: attending(attn_mask="learned"),
    "encoder": lambda: stack(nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)),
    "convolution": lambda: stack(nn.Conv1d(3, 4, 2), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2), nn.MaxPool1d(2)),
    "batch norm": lambda: stack(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.SiLU(), nn.AvgPool1d(2)),
    "spectral norm": lambda: stack(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Softplus(), nn.RMSNorm(4)),
    "dropout": lambda: stack(nn.ConvTranspose1d(3, 2, 2), nn.PReLU(), nn.Dropout(0.3), nn.ELU()),
}


@pytest.mark.parametrize("name", CRITICS)
def test_gradient_penalties(name):
    model, x = CRITICS[name](), torch.randn(5, 3, 4)
    model(x)
    check(model, x, penalty)


def test_a_penalty_on_the_gradients_of_the_parameters():
    def loss(model, x):
        fit = model(x).square().mean()
        grads = torch.autograd.grad(fit, list(model.parameters()), create_graph=True)
        return fit + sum(grad.square().sum() for grad in grads)

    check(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), torch.randn(5, 4), loss)


def pairs(self, x):
    return torch.view_as_complex(self.a(x).reshape(-1, 2, 2))


COMPLEX = {
    "conj": lambda self, x: (pairs(self, x) * pairs(self, x).conj()).real,
    "mH": lambda self, x: (pairs(self, x).mH @ pairs(self, x)).abs(),
    "imag of conj": lambda self, x: pairs(self, x).conj().imag * x[:, :2],
    "resolved": lambda self, x: torch.view_as_real(pairs(self, x).conj().resolve_conj()),
    "weight": lambda self, x: (pairs(self, x) @ self.w).imag,
    "conjugate weight": lambda self, x: (pairs(self, x) @ self.w.conj() * 1j).real,
    "einsum": lambda self, x: torch.einsum("bi,io->bo", pairs(self, x).conj(), self.w).angle(),
    "spectral": lambda self, x: torch.fft.irfft(torch.fft.rfft(self.a(x)) * self.w[0]),
    "vdot": lambda self, x: torch.vdot(pairs(self, x)[:, 0], pairs(self, x)[:, 1]).imag,
    "beside a write": lambda self, x: (pairs(self, x).conj() * self.a(x).relu_()[:, :2]).conj().imag,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers(name):
    model = Model(COMPLEX[name], a=nn.Linear(4, 4), w=torch.randn(2, 3, dtype=torch.cfloat))
    check(model, torch.randn(5, 4), lambda model, x: model(x).sin().mean())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.weight * grad, None


class ClipNorm(torch.autograd.Function):
    """Its backward is not linear, and reads the whole batch's gradient."""

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm().clamp(min=1e-3)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        signs = x.sign()
        ctx.mark_non_differentiable(signs)
        ctx.set_materialize_grads(False)
        return x.mul_(2), signs

    @staticmethod
    def backward(ctx, grad, unused):
        assert unused is None
        return grad.sign()


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x).tanh()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).tanh().backward(grad)
        return x.grad, None


def hooked(self, x):
    handle = self.b.register_full_backward_hook(
        lambda module, inputs, outputs: (inputs[0].clamp(-0.01, 0.01),)
    )
    y = self.b(self.a(x))
    handle.remove()
    return y


BACKWARDS = {
    "reversal": lambda self, x: self.b(Reversal.apply(self.a(x), 0.3)),
    "clipped activation": lambda self, x: self.b(ClipNorm.apply(self.a(x))),
    "clipped weight": lambda self, x: self.a(x) @ ClipNorm.apply(self.b.weight),
    "in place, with two results": lambda self, x: torch.mul(*Doubling.apply(self.a(x))),
    "backward inside backward": lambda self, x: Recomputing.apply(self.a(x), self.b),
    "module hook": hooked,
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_custom_backward_functions(name):
    model = Model(BACKWARDS[name], a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    check(model, torch.randn(5, 4), lambda model, x: model(x).sin().mean())


HALF = {
    "mean": lambda y, x: (y.abs() + 100).mean(),
    "mse": lambda y, x: functional.mse_loss(y, x + 10),
    "scaled mse": lambda y, x: functional.mse_loss(y, x).float() * 2**14,
    "l1": lambda y, x: functional.l1_loss(y, x + 100),
    "smooth l1": lambda y, x: functional.smooth_l1_loss(y, x + 100),
    "huber": lambda y, x: functional.huber_loss(y, x + 100),
    "binary cross entropy": lambda y, x: functional.binary_cross_entropy_with_logits(
        y + 50, torch.zeros_like(x)
    ),
    "variance": lambda y, x: (y * 20).var(),
    "norm": lambda y, x: (y * 20).norm(),
    "column means": lambda y, x: (y + 100).mean(0).square().mean(),
    "sum that cancels": lambda y, x: (y + torch.where(torch.arange(4000)[:, None] < 2000, 50, -50)).sum(),
}


@pytest.mark.parametrize("name", HALF)
def test_a_half_precision_loss_overflows_only_where_one_process_does(name):
    model, x = nn.Linear(4, 4).half(), torch.randn(4000, 4).half()
    assert HALF[name](model(x), x).isfinite()
    mixes_samples = name in ("variance", "norm", "column means")
    check(model, x, lambda model, x: HALF[name](model(x), x), FSDP if mixes_samples else MICROBATCHES)


def test_a_penalty_on_the_input_itself():
    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    check(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), torch.randn(5, 4), loss, MICROBATCHES)


def test_a_loss_may_use_forward_mode_derivatives():
    def loss(model, x):
        value, slope = torch.func.jvp(model, (x,), (torch.ones_like(x),))
        return (value + slope).square().mean()

    check(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU()), torch.randn(6, 4), loss, MICROBATCHES)
