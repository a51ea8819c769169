"""Frozen weights of bitsandbytes and torchao are stored, gathered and saved in their packed form."""

import copy
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import shardfx
from tests.support import ranks
from tests.support.trainers import llama

DP = "mesh dp=2\ninput ** (dp, ...)\n"
FSDP = DP + "fsdp dp\n"
WIDTH, WIDE = 64, 320
sys.path.append(f"{sys.prefix}/torchao")  # where `make setup` installs it

KINDS = ["nf4", "nested", "in bf16", "int8", "outliers", "torchao int8", "torchao int4"]


def layer(kind, rows, columns):
    import bitsandbytes as bnb
    from torchao import quantization as ao

    if kind.startswith("torchao"):
        made = nn.Linear(columns, rows)
        int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
        ao.quantize_(made, ao.Int8WeightOnlyConfig() if kind == "torchao int8" else int4)
    elif kind in ("int8", "outliers"):
        made = bnb.nn.Linear8bitLt(
            columns, rows, has_fp16_weights=False, threshold=1.0 * (kind == "outliers")
        )
        made.train(kind == "int8")  # on the CPU, only evaluation takes the path of a GPU
    else:
        storage = torch.bfloat16 if kind == "in bf16" else torch.uint8
        made = bnb.nn.Linear4bit(columns, rows, True, None, kind == "nested", "nf4", storage)
    return made.to(made.weight.device).requires_grad_(False)  # which is when bitsandbytes quantizes


def build(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, WIDTH), layer(kind, WIDE, WIDTH), nn.Tanh(), layer(kind, WIDTH, WIDE))


def loss(model, x):
    return model(x).square().mean()


def contents(model):
    return [(name, type(value), id(value), vars(value).keys()) for name, value in model.named_parameters()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_has_eager_numbers_and_keeps_no_unpacked_weight(kind):
    model, example = build(kind), (torch.randn(4, 3),)
    before, keys = contents(model), list(model.state_dict())
    report = shardfx.verify(model, FSDP, example=example, loss=loss, per_rank=True)
    assert report.ok, report
    plan = shardfx.plan(model, FSDP, example=example, loss=loss, per_rank=True, device="cpu")
    gathered = sum(
        it.sent_bytes for it in plan.collectives() if it.kind == "all_gather" and it.phase == "forward"
    )
    assert ("MatMul8bit" in str(plan)) == (kind == "outliers")  # whose shapes depend on values
    assert 0 < gathered < 2 * WIDTH * WIDE * 4 / 2 / 3
    assert (contents(model), list(model.state_dict())) == (before, keys)
    if kind != "outliers":
        deep = nn.Sequential(model[0], *(layer(kind, WIDE, WIDE) for _ in range(8)))
        deep[0] = nn.Linear(3, WIDE)
        plan = shardfx.plan(deep, DP, example=example, loss=loss, per_rank=True, device="cpu")
        assert plan.peak_bytes() < 8 * WIDE * WIDE * 4  # the weights in float32


def test_precision_leaves_scales_alone_and_a_bias_may_be_cast():
    model = build("nf4")
    model[1].compute_dtype, model[1].compute_type_is_set = torch.bfloat16, True
    assert shardfx.plan(model, FSDP, example=(torch.randn(4, 3),), loss=loss, device="cpu").flops()
    spec = FSDP + "precision compute=bf16 params=bf16"
    report = shardfx.verify(build("nf4"), spec, example=(torch.randn(4, 3).bfloat16(),), loss=loss)
    assert report.ok, report


def life_cycle(kind, folder):
    """From rank 0's values through a checkpoint and files, to models that were built on the meta device."""
    rank, reference = dist.get_rank(), build(kind)
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(rank))
    expected = reference(x)

    def compiled(model, spec=FSDP):
        return shardfx.compile(model, spec, local_inputs=True, autograd=True, strict=True)

    def blank(spec=FSDP):
        with shardfx.empty_weights():
            model = build(kind)
        return compiled(model, spec)

    def check(model):
        torch.testing.assert_close(model(x), expected)

    sharded = compiled(build(kind, seed=rank))
    check(sharded)
    frozen = [parameter for parameter in sharded.parameters() if not parameter.requires_grad]
    assert all(2 * parameter.to_local().nbytes == parameter.nbytes for parameter in frozen)
    assert sum(buffer.nbytes for buffer in sharded.buffers()) < 3000
    with torch.profiler.profile(record_shapes=True) as profile:
        sharded(x).sum().backward()
    products = [it for it in profile.events() if it.name in ("bitsandbytes::gemm_4bit", "aten::mm")]
    assert products and not any(10 in shape for it in products for shape in it.input_shapes)

    with sharded.unsharded() as full:
        pass
    check(full)
    shardfx.save(folder / "checkpoint", sharded)
    shardfx.load(folder / "checkpoint", resumed := blank(DP))
    check(resumed)
    shardfx.save_safetensors(folder / "export", sharded)
    shardfx.load_safetensors(folder / "export", loaded := blank())
    check(loaded)
    (other := compiled(build(kind, seed=5))).load_state_dict(reference.state_dict())
    check(other)
    if not kind.startswith("torchao"):  # the export is in the library's own format
        torch.testing.assert_close(
            load_file(folder / "export/model.safetensors"), dict(reference.state_dict())
        )


@pytest.mark.parametrize(
    "kind", ["nested", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("int8", "torchao int8"))]
)
def test_a_rank_stores_half_multiplies_its_own_rows_and_loses_nothing(kind, tmp_path):
    ranks.run(2, life_cycle, kind, tmp_path)


def load_transformers_files(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
    from transformers.integrations import replace_with_bnb_linear

    config, tokens = AutoConfig.from_pretrained(folder), torch.arange(8)[None]
    with shardfx.empty_weights():
        model = AutoModelForCausalLM.from_config(config)
        replace_with_bnb_linear(model, ["lm_head"], BitsAndBytesConfig.from_dict(config.quantization_config))
    sharded = shardfx.compile(model, FSDP, per_rank=True)
    shardfx.load_safetensors(folder, sharded)
    expected = AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"})(tokens).logits
    torch.testing.assert_close(sharded(tokens).logits, expected)


@pytest.mark.slow
def test_a_model_on_the_meta_device_loads_the_files_of_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    llama(num_hidden_layers=1, hidden_size=96, intermediate_size=WIDE).save_pretrained(tmp_path / "floats")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=quantization, device_map={"": "cpu"}
    ).save_pretrained(tmp_path / "packed")
    ranks.run(2, load_transformers_files, tmp_path / "packed")


def run_eagerly(kind):
    x, reference = torch.ones(2, 3), build(kind)
    sharded = shardfx.compile(build(kind), FSDP + "eager 1", local_inputs=True, autograd=True)
    for model in (reference, sharded, reference, sharded):
        loss(model, x).backward()
    torch.testing.assert_close(sharded.full_grads()["0.weight"], reference[0].weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_a_quantized_layer_may_be_an_eager_module(kind):
    ranks.run(2, run_eagerly, kind)


def replace_a_weight():
    x, sharded, other = torch.ones(2, 3), shardfx.compile(build("nested"), FSDP), build("nested")
    other[1].weight = build("nested", seed=1)[1].weight
    with sharded.unsharded(write_back=True) as model:
        model[1].weight = copy.deepcopy(other[1].weight)
    torch.testing.assert_close(sharded(x), other(x).detach())
    torch.testing.assert_close(pickle.loads(pickle.dumps(sharded))(x), other(x).detach())


def test_a_new_weight_brings_its_own_scales():
    ranks.run(2, replace_a_weight)


def merge_an_adapter(kind):
    import peft

    def tuned():
        config = peft.LoraConfig(r=2, target_modules=["1"], init_lora_weights=False)
        model = build(kind)
        model.is_loaded_in_4bit = True  # as transformers marks it
        return peft.get_peft_model(model, config)

    x = torch.ones(2, 3)
    with shardfx.compile(tuned(), FSDP).unsharded() as model:
        torch.testing.assert_close(model.merge_and_unload()(x), tuned().merge_and_unload()(x))


@pytest.mark.slow
def test_peft_merges_an_adapter_into_the_unsharded_model():
    ranks.run(2, merge_an_adapter, "nested")


def load_another_format(folder):
    model = build("nf4")
    state = {key.replace("nf4", "fp4"): value for key, value in model.state_dict().items()}
    save_file(state, file := folder / f"{dist.get_rank()}.safetensors")
    with pytest.raises(shardfx.RunError, match="bitsandbytes__fp4"):
        shardfx.load_safetensors(file, shardfx.compile(model, "mesh dp=1"))


def test_files_in_another_4_bit_format_are_refused(tmp_path):
    ranks.run(1, load_another_format, tmp_path)


def test_the_global_view_splits_the_rows_of_a_4_bit_product():
    plan = shardfx.plan(build("nf4"), DP, example=(torch.randn(4, 3),), loss=loss, device="cpu")
    assert {it.kind for it in plan.collectives()} == {"all_reduce"}
